// From a grid entry or a matrix to pixel coordinates, and back for the matrix's gradient.
// SourceParams gives the formulas. V and R are as in taps.h.
#pragma once

#include "common/taps.h"

namespace stn {

// Farther than any image is wide, yet still finite in float32 once scaled by an image's width.
constexpr double kFar = 1e24;
// A projective denominator smaller than this counts as zero.
constexpr double kHorizon = 1e-12;

// Keeps NaN.
template <class R, class V>
STN_INLINE V limit_far(V x) {
  return smaller(splat<V>(R(kFar)), larger(splat<V>(R(-kFar)), x));
}

template <class V, class R>
STN_INLINE V grid_to_pixel(V entry, R scale, V shift, const Axis<R>& axis) {
  // Scaling must turn neither a huge entry into an infinite one, nor infinity times 0 into NaN.
  const V pixel = mul_add(limit_far<R>(entry), splat<V>(scale), shift);
  return axis.repeats() ? pixel + (entry - entry) : pixel;
}

// torch adds 1 to a normalized entry before it scales it, and that rounding decides the ties of
// nearest mode. Entries in pixels have no shift, and are left alone.
template <class V, class R>
STN_INLINE V rounded_like_torch(V entry, R shift) {
  return shift == R(0) ? entry : (entry + R(1)) - R(1);
}

// For affine_grid: a position in normalized units. The steps are torch's, a linspace that is then
// shrunk, so that nearest sampling finds the same ties on either grid.
template <class R, class V>
STN_INLINE V normalized_position(const SourceParams& p, int a, V position) {
  const R last = R(p.size[a] - 1), step = R(2) / larger(last, R(1));
  const V low = mul_add(splat<V>(step), last / 2 - magnitude(position), splat<V>(R(-1)));
  const V aligned = position < R(0) ? low : -low;
  return 2 * R(p.unit[a]) == last ? aligned : aligned * last / (last + 1);
}

// The index of the output's center along axis a, from which positions are counted.
template <class R>
STN_INLINE R output_center(const SourceParams& p, int a) {
  return R(p.size[a] - 1) / 2;
}

// M[row][column], from that entry of theta.
template <class R>
STN_INLINE R matrix_entry(const SourceParams& p, int row, int column, double theta) {
  const double entry = theta * p.factor[row][column];
  return R(theta - theta == 0 ? limit_far<double>(entry) : entry);
}

template <class R, int D>
struct Matrix {
  R entry[D + 1][D + 1];  // the last row is unused unless projective
  R shift[D];

  template <class V>
  STN_INLINE V row(int a, const V (&position)[D], R extra) const {
    V sum = splat<V>(entry[a][D] + extra);
    STN_UNROLL
    for (int j = D - 1; j >= 0; --j) sum = mul_add(splat<V>(entry[a][j]), position[j], sum);
    return sum;
  }

  template <class V>
  STN_INLINE void affine(const V (&position)[D], V (&pixel)[D]) const {
    STN_UNROLL
    for (int a = 0; a < D; ++a) pixel[a] = row(a, position, shift[a]);
  }

  // A point on the horizon goes far away, to the side that its numerator points to.
  template <class V>
  STN_INLINE void projective(const V (&position)[D], V (&pixel)[D]) const {
    const V depth = row(D, position, R(0));
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      const V top = row(a, position, R(0));
      const V far = (top < R(0) ? splat<V>(R(-kFar)) : splat<V>(R(kFar))) + (top - top);
      pixel[a] = magnitude(depth) < R(kHorizon) ? far : top / depth + shift[a];
    }
  }

  // Turns the gradient of the pixel coordinates, grad[0..D), into that of the D + 1 row products.
  template <class V>
  STN_INLINE void projective_backward(const V (&position)[D], const V (&pixel)[D],
                                      V (&grad)[D + 1]) const {
    const V depth = row(D, position, R(0));
    const V inverse = magnitude(depth) < R(kHorizon) ? V{} : R(1) / depth;
    grad[D] = V{};
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      grad[a] = grad[a] * inverse;
      grad[D] = weigh(grad[a], shift[a] - pixel[a], grad[D]);
    }
  }
};

// Adds one point's share to the gradient of a row of M. Times `factor`, that is theta's gradient.
template <int D, class V>
STN_INLINE void add_row_gradient(V grad, const V (&position)[D], V (&sum)[D + 1]) {
  STN_UNROLL
  for (int j = 0; j < D; ++j) sum[j] = mul_add(grad, position[j], sum[j]);
  sum[D] = sum[D] + grad;
}

}  // namespace stn
