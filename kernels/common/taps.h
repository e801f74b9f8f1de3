// Finds the taps of a pixel coordinate, one axis at a time. A tap is an input pixel that the
// interpolation reads, together with its weight. Each axis has K taps: 1 in nearest mode, 2 in
// linear mode and 4 in cubic mode.
//
// R is the scalar type. V is R on CUDA, and a vector of R on the CPU. Two rules hold for every
// coordinate, including NaN and infinity:
//
//   - Every index is inside the image, so it is safe to read.
//   - A tap that must not contribute has a weight of exactly 0, and `add_weighted` skips such a
//     tap. A NaN or an infinity in the image therefore affects only the output points that use it.
#pragma once

#include "common/params.h"

namespace stn {

template <class R>
struct Axis {
  R size;
  int padding;
  STN_INLINE R last() const { return size - 1; }
  STN_INLINE bool repeats() const { return padding >= kReflect; }
};

template <class R>
STN_INLINE Axis<R> image_axis(const SampleParams& p, int a) {
  return {R(p.image_size[a]), int(p.padding[a])};
}

template <class V, int K>
struct Taps {
  V index[K];      // pixel indices, stored as floating-point numbers
  V weight[K];     // 0 for a tap outside the image
  V slope[K];      // d weight / d coordinate
  V inside;        // total weight of the taps inside the image; the fill value gets the rest
  V inside_slope;  // d inside / d coordinate
  V poison;        // NaN if the coordinate is invalid (see `poison_of`), otherwise 0
};

// A pixel coordinate so far outside the image that even cubic interpolation reads no pixel inside
// it. With constant or border padding, `find_taps` clamps a coordinate to the range
// [kOutsideImage, size - kOutsideImage].
constexpr int kOutsideImage = -8;

// Clamps x to [low, high]. Returns `low` if x is NaN.
template <class V, class R>
STN_INLINE V clamp(V x, R low, R high) {
  return smaller(larger(x, splat<V>(low)), splat<V>(high));
}

template <class V, class R>
STN_INLINE V wrap(V x, R period) {
  return mul_add(round_down(x / period), splat<V>(-period), x);
}

// Maps coordinate x into the image with the axis's padding mode, which must not be kConstant. Sets
// `sign` to the derivative of the result with respect to x (1, -1 or 0).
template <class V, class R>
STN_INLINE V bring_inside(V x, const Axis<R>& axis, V& sign) {
  sign = splat<V>(R(1));
  if (axis.padding == kCircular) {
    x = wrap(x, axis.size);
  } else if (axis.padding != kReplicate) {
    const R mirror = axis.padding == kReflect ? R(0) : R(-0.5);
    const R span = axis.padding == kReflect ? larger(axis.last(), R(1)) : axis.size;
    const V along = wrap(magnitude(x - mirror), 2 * span);
    sign = x < mirror ? -sign : sign;
    sign = along > span ? -sign : sign;
    x = smaller(along, 2 * span - along) + mirror;
  }
  sign = x > R(0) ? sign : V{};
  sign = x < axis.last() ? sign : V{};
  return clamp(x, R(0), axis.last());
}

// Returns NaN if sampling at coordinate x is undefined, and 0 otherwise. A NaN coordinate is always
// undefined. An infinite one is undefined only with mirror or circular padding. With constant or
// border padding it simply reads the fill value or the border.
template <class V, class R>
STN_INLINE V poison_of(V x, const Axis<R>& axis) {
  if (axis.repeats()) return x - x;
  return x != x ? x : V{};
}

// Computes the four weights of Keys' cubic kernel and their derivatives. It uses a = -0.75, as
// torch and OpenCV do. `t` in [0, 1) is the distance from the second of the four pixels.
template <class R, class V>
STN_INLINE void cubic_weights(V t, V (&weight)[4], V (&slope)[4]) {
  constexpr R a = R(-0.75);
  const V s = R(1) - t;
  weight[0] = a * t * s * s;
  weight[1] = ((a + 2) * t - (a + 3)) * t * t + R(1);
  weight[2] = ((a + 2) * s - (a + 3)) * s * s + R(1);
  weight[3] = a * s * t * t;
  slope[0] = a * s * (s - R(2) * t);
  slope[1] = (3 * (a + 2) * t - 2 * (a + 3)) * t;
  slope[2] = (2 * (a + 3) - 3 * (a + 2) * s) * s;
  slope[3] = a * t * (R(2) * s - t);
}

// Returns the K pixels along one axis that interpolation at coordinate x reads, with their weights.
template <int K, class V, class R>
STN_INLINE Taps<V, K> find_taps(V x, const Axis<R>& axis) {
  Taps<V, K> taps;
  taps.poison = poison_of(x, axis);

  // Apply the padding mode as torch does. In nearest and linear mode, it applies to the coordinate.
  // In cubic mode, it applies to the index of each tap (each pixel that is read). Circular padding
  // applies to the indices in every mode, because a point may lie between the last pixel and the
  // first.
  const bool pad_taps = axis.padding == kCircular || (K == 4 && axis.padding != kConstant);
  V sign = splat<V>(R(1));
  if (!axis.repeats()) x = clamp(x, R(kOutsideImage), axis.size - kOutsideImage);
  if (axis.padding != kConstant && !pad_taps) x = bring_inside(x, axis, sign);

  V first = K == 1 ? round_even(x) : round_down(x);
  if constexpr (K == 1) {
    taps.weight[0] = splat<V>(R(1));
    taps.slope[0] = V{};
  } else if constexpr (K == 2) {
    taps.weight[1] = x - first;
    taps.weight[0] = R(1) - taps.weight[1];
    taps.slope[0] = -sign;
    taps.slope[1] = sign;
  } else {
    cubic_weights<R>(x - first, taps.weight, taps.slope);
    first = first - R(1);
  }

  V any_outside = V{};
  taps.inside = taps.inside_slope = V{};
  STN_UNROLL
  for (int k = 0; k < K; ++k) {
    V index = first + R(k);
    if (pad_taps) index = bring_inside(index, axis, sign);
    index = index + taps.poison;
    taps.index[k] = clamp(index, R(0), axis.last());
    taps.weight[k] = taps.index[k] == index ? taps.weight[k] : V{};
    taps.slope[k] = taps.index[k] == index ? taps.slope[k] : V{};
    any_outside = taps.index[k] == index ? any_outside : splat<V>(R(1));
    taps.inside = taps.inside + taps.weight[k];
    taps.inside_slope = taps.inside_slope + taps.slope[k];
  }
  // If all taps (the pixels that are read) are inside the image, set their total weight to exactly
  // 1. Without this, a rounding error could give a small weight to the fill value. If the fill
  // value is NaN, that would make the result NaN.
  taps.inside = any_outside == R(0) ? splat<V>(R(1)) : taps.inside;
  taps.inside_slope = any_outside == R(0) ? V{} : taps.inside_slope;
  return taps;
}

// Returns the two pixels that linear interpolation reads at x, with their weights. The pixels are
// always adjacent, so that one load can fetch both. If one of them would lie outside the image, the
// pair is shifted inward, and the pixel that enters the pair gets weight 0. The axis must have at
// least two pixels, and its padding must not be circular.
template <class V, class R>
STN_INLINE Taps<V, 2> find_pair(V x, const Axis<R>& axis) {
  Taps<V, 2> taps;
  taps.poison = poison_of(x, axis);
  V sign = splat<V>(R(1));
  if (axis.padding != kConstant) x = bring_inside(x, axis, sign) + taps.poison;

  const V left = round_down(x);
  taps.index[0] = clamp(left, R(0), axis.last() - 1);
  taps.index[1] = taps.index[0] + R(1);
  const V t = x - taps.index[0];
  taps.weight[0] = larger(R(1) - magnitude(t), V{});
  taps.weight[1] = larger(R(1) - magnitude(t - R(1)), V{});
  taps.inside = taps.weight[0] + taps.weight[1];

  const V shifted_by = left - taps.index[0];
  taps.slope[0] = shifted_by == R(0) ? -sign : (shifted_by == R(-1) ? sign : V{});
  taps.slope[1] = shifted_by == R(0) ? sign : (shifted_by == R(1) ? -sign : V{});
  taps.inside_slope = taps.slope[0] + taps.slope[1];
  return taps;
}

// Returns sum + weight * value. If the weight is 0, the value is ignored even if it is NaN or
// infinite. If SkipZeroWeights is false, there is no such exception, so 0 times a NaN or an
// infinity gives NaN.
template <bool SkipZeroWeights = true, class V>
STN_INLINE V add_weighted(V weight, V value, V sum) {
  if constexpr (!SkipZeroWeights) return mul_add(weight, value, sum);
  return weight != V{} ? mul_add(weight, value, sum) : sum;
}

// Returns the fill value's contribution to a sampled value. This is `fill` times the total
// interpolation weight of the pixels that lie outside the image. Returns `undefined` if a
// coordinate is invalid, which a NaN in `poison` indicates.
template <int D, int K, class V, class R>
STN_INLINE V background(const Taps<V, K> (&taps)[D], R fill, R undefined) {
  V inside = taps[0].inside, poison = taps[0].poison;
  STN_UNROLL
  for (int a = 1; a < D; ++a) {
    inside = inside * taps[a].inside;
    poison = poison + taps[a].poison;
  }
  const V filled = fill == 0 ? V{} : add_weighted(R(1) - inside, splat<V>(fill), V{});
  return poison == R(0) ? filled : splat<V>(undefined);
}

// Returns the derivative of the fill value's contribution with respect to the coordinate on axis
// `along`. The contribution is `fill` times the interpolation weight of the pixels outside the
// image. An invalid coordinate, such as NaN, deliberately gives a NaN derivative, so that the user
// can see from the gradient that training has diverged.
template <int D, int K, class V, class R>
STN_INLINE V background_slope(const Taps<V, K> (&taps)[D], int along, R fill) {
  V slope = splat<V>(R(-1)), poison = V{};
  STN_UNROLL
  for (int a = 0; a < D; ++a) {
    slope = slope * (a == along ? taps[a].inside_slope : taps[a].inside);
    poison = a == 0 ? taps[a].poison : poison + taps[a].poison;
  }
  return fill == 0 ? poison : add_weighted(slope, splat<V>(fill), poison);
}

// Returns `sum` plus the weighted sum of K^D pixel values, which are ordered with x varying
// fastest. If `Along` is the index of an axis, the result is the derivative along that axis: the
// derivatives of the weights (`slope`) then replace the weights on that axis.
template <int Along, bool SkipZeroWeights = true, int D, int K, int A = D - 1, class V>
STN_INLINE V interpolate(const V* value, const V (&weight)[D][K], const V (&slope)[D][K], V sum) {
  constexpr int step = A == 0 ? 1 : (A == 1 ? K : K * K);
  STN_UNROLL
  for (int k = 0; k < K; ++k) {
    V inner = value[k * step];
    if constexpr (A > 0)
      inner =
          interpolate<Along, SkipZeroWeights, D, K, A - 1>(value + k * step, weight, slope, V{});
    sum = add_weighted<SkipZeroWeights>(A == Along ? slope[A][k] : weight[A][k], inner, sum);
  }
  return sum;
}

// Pass this as `Along` to make `interpolate` return the value instead of a derivative.
constexpr int kValue = -1;

}  // namespace stn
