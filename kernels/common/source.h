// Computes the pixel coordinates at which the input image is sampled. Their "source" is either a
// sampling grid or a transformation matrix. For a matrix, this file also computes the gradient. The
// formulas are in the comment on SourceParams in params.h.
//
// `R` is the scalar type. On CUDA, the type `V` is the same as `R`. On the CPU, `V` is a SIMD
// vector of `R`. A "position" is the location of an output point, in pixels from the output's
// center.
#pragma once

#include "common/taps.h"

namespace stn {

// A coordinate so large that it lies outside every image. It is still small enough that multiplying
// it by an image's width does not overflow float32.
constexpr double kFar = 1e24;
// A projective denominator whose magnitude is below this value is treated as zero.
constexpr double kHorizon = 1e-12;

// Clamps x to [-kFar, kFar]. A NaN stays NaN.
template <class R, class V>
STN_INLINE V limit_far(V x) {
  return smaller(splat<V>(R(kFar)), larger(splat<V>(R(-kFar)), x));
}

template <class V, class R>
STN_INLINE V grid_to_pixel(V entry, R scale, V shift, const Axis<R>& axis) {
  // Clamp the entry before scaling it. Otherwise the product could overflow to infinity, or an
  // infinite entry times a scale of 0 could give NaN.
  const V pixel = mul_add(limit_far<R>(entry), splat<V>(scale), shift);
  return axis.repeats() ? pixel + (entry - entry) : pixel;
}

// Gives a normalized grid entry the same rounding error that it gets in torch. torch adds 1 to the
// entry before scaling it. If a point lies halfway between two pixels, the rounding error of that
// sum decides which pixel "nearest" interpolation reads. If `shift` is 0, as it is for a grid in
// pixel units, the entry is returned unchanged.
template <class V, class R>
STN_INLINE V rounded_like_torch(V entry, R shift) {
  return shift == R(0) ? entry : (entry + R(1)) - R(1);
}

// Converts an output position from pixels to normalized units, for affine_grid. The arithmetic is
// the same as in torch (a linspace that is then scaled down), so the rounding errors are the same
// too. For a point halfway between two pixels, "nearest" interpolation therefore reads the same
// pixel with our grid as with torch's.
template <class R, class V>
STN_INLINE V normalized_position(const SourceParams& p, int a, V position) {
  const R last = R(p.size[a] - 1), step = R(2) / larger(last, R(1));
  const V low = mul_add(splat<V>(step), last / 2 - magnitude(position), splat<V>(R(-1)));
  const V aligned = position < R(0) ? low : -low;
  return 2 * R(p.unit[a]) == last ? aligned : aligned * last / (last + 1);
}

// Returns the pixel index of the output's center along axis a. Output points are measured from this
// center when a matrix is applied to them.
template <class R>
STN_INLINE R output_center(const SourceParams& p, int a) {
  return R(p.size[a] - 1) / 2;
}

// Converts `theta`, which is one entry of the user's matrix, from normalized units to pixel units.
// The comment on SourceParams in params.h calls the result M[row][column].
template <class R>
STN_INLINE R matrix_entry(const SourceParams& p, int row, int column, double theta) {
  const double entry = theta * p.factor[row][column];
  return R(theta - theta == 0 ? limit_far<double>(entry) : entry);
}

template <class R, int D>
struct Matrix {
  R entry[D + 1][D + 1];  // only a projective matrix uses the last row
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

  // Applies the projective matrix. If the denominator is almost zero, the quotient is not used.
  // The coordinate is then -kFar or kFar (far outside the image), with the sign of the numerator.
  template <class V>
  STN_INLINE void projective(const V (&position)[D], V (&pixel)[D]) const {
    const V denominator = row(D, position, R(0));
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      const V numerator = row(a, position, R(0));
      const V far =
          (numerator < R(0) ? splat<V>(R(-kFar)) : splat<V>(R(kFar))) + (numerator - numerator);
      pixel[a] = magnitude(denominator) < R(kHorizon) ? far : numerator / denominator + shift[a];
    }
  }

  // Computes the backward pass of `projective` in place. On entry, grad[0..D) is the gradient of
  // the pixel coordinates. On return, grad[0..D] is the gradient of the D + 1 homogeneous
  // coordinates, which are the product of the matrix and the position.
  template <class V>
  STN_INLINE void projective_backward(const V (&position)[D], const V (&pixel)[D],
                                      V (&grad)[D + 1]) const {
    const V denominator = row(D, position, R(0));
    const V inverse = magnitude(denominator) < R(kHorizon) ? V{} : R(1) / denominator;
    grad[D] = V{};
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      grad[a] = grad[a] * inverse;
      grad[D] = add_weighted(grad[a], shift[a] - pixel[a], grad[D]);
    }
  }
};

// Adds one output point's contribution to `sum`, which is the gradient of one matrix row. The
// matrix is in pixel units, so the gradient must later be multiplied by SourceParams::factor to
// give the gradient of theta.
template <int D, class V>
STN_INLINE void add_row_gradient(V grad, const V (&position)[D], V (&sum)[D + 1]) {
  STN_UNROLL
  for (int j = 0; j < D; ++j) sum[j] = mul_add(grad, position[j], sum[j]);
  sum[D] = sum[D] + grad;
}

}  // namespace stn
