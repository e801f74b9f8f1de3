// From a pixel coordinate to the pixels that it reads and their weights, one axis at a time.
//
// V is a number (CUDA) or a vector of numbers (CPU), and R is the number. Two rules hold for any
// coordinate, NaN and infinity included:
//   - every index is inside the image, so reading it is safe;
//   - a tap that must not count has weight exactly 0, and `weigh` skips it rather than multiplying,
//     so a NaN or an infinity in the image reaches only the points that really use it.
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
  V index[K];      // whole numbers
  V weight[K];     // 0 outside the image
  V slope[K];      // d weight / d coordinate
  V inside;        // the weight that falls on the image; the rest goes to the fill
  V inside_slope;  // d inside / d coordinate
  V poison;        // NaN if the coordinate has no place in the image, else 0
};

// A place whose taps all miss the image.
constexpr int kNowhere = -8;

// NaN gives `low`.
template <class V, class R>
STN_INLINE V clamp(V x, R low, R high) {
  return smaller(larger(x, splat<V>(low)), splat<V>(high));
}

template <class V, class R>
STN_INLINE V wrap(V x, R period) {
  return mul_add(round_down(x / period), splat<V>(-period), x);
}

// Applies a padding rule other than kConstant. `sign` is the derivative of the result.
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

// Infinity is far outside the image or on its border, but it has no place in a repeating pattern.
template <class V, class R>
STN_INLINE V poison_of(V x, const Axis<R>& axis) {
  if (axis.repeats()) return x - x;
  return x != x ? x : V{};
}

// Keys' cubic with a = -0.75, as in torch and OpenCV, at a fraction t past the second tap.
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

template <int K, class V, class R>
STN_INLINE Taps<V, K> find_taps(V x, const Axis<R>& axis) {
  Taps<V, K> taps;
  taps.poison = poison_of(x, axis);

  // torch pads the coordinate for nearest and linear, and each tap for cubic. Wrapping is done
  // per tap as well, because a point may lie between the last pixel and the first.
  const bool pad_taps = axis.padding == kCircular || (K == 4 && axis.padding != kConstant);
  V sign = splat<V>(R(1));
  if (!axis.repeats()) x = clamp(x, R(kNowhere), axis.size - kNowhere);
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

  V strays = V{};
  taps.inside = taps.inside_slope = V{};
  STN_UNROLL
  for (int k = 0; k < K; ++k) {
    V index = first + R(k);
    if (pad_taps) index = bring_inside(index, axis, sign);
    index = index + taps.poison;
    taps.index[k] = clamp(index, R(0), axis.last());
    taps.weight[k] = taps.index[k] == index ? taps.weight[k] : V{};
    taps.slope[k] = taps.index[k] == index ? taps.slope[k] : V{};
    strays = taps.index[k] == index ? strays : splat<V>(R(1));
    taps.inside = taps.inside + taps.weight[k];
    taps.inside_slope = taps.inside_slope + taps.slope[k];
  }
  // Rounding must not leave a trace of the fill in the interior: the fill may be NaN.
  taps.inside = strays == R(0) ? splat<V>(R(1)) : taps.inside;
  taps.inside_slope = strays == R(0) ? V{} : taps.inside_slope;
  return taps;
}

// Linear taps that are always neighbors in the image, so that one load fetches both. At an edge
// the pair slides inwards, and the pixel that it takes on gets no weight. The axis must have two
// pixels or more, and must not be circular.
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

  const V slid = left - taps.index[0];
  taps.slope[0] = slid == R(0) ? -sign : (slid == R(-1) ? sign : V{});
  taps.slope[1] = slid == R(0) ? sign : (slid == R(1) ? -sign : V{});
  taps.inside_slope = taps.slope[0] + taps.slope[1];
  return taps;
}

// sum + weight * value, where a weight of 0 ignores the value altogether.
// Without Care it is a plain product, which differs only by giving NaN.
template <bool Care = true, class V>
STN_INLINE V weigh(V weight, V value, V sum) {
  if constexpr (!Care) return mul_add(weight, value, sum);
  return weight != V{} ? mul_add(weight, value, sum) : sum;
}

// What a point gets besides its taps: its share of the fill, or `undefined` if it is poisoned.
template <int D, int K, class V, class R>
STN_INLINE V background(const Taps<V, K> (&taps)[D], R fill, R undefined) {
  V inside = taps[0].inside, poison = taps[0].poison;
  STN_UNROLL
  for (int a = 1; a < D; ++a) {
    inside = inside * taps[a].inside;
    poison = poison + taps[a].poison;
  }
  const V filled = fill == 0 ? V{} : weigh(R(1) - inside, splat<V>(fill), V{});
  return poison == R(0) ? filled : splat<V>(undefined);
}

// d background / d coordinate `along`. It is NaN at a poisoned point, so that divergence shows.
template <int D, int K, class V, class R>
STN_INLINE V background_slope(const Taps<V, K> (&taps)[D], int along, R fill) {
  V slope = splat<V>(R(-1)), poison = V{};
  STN_UNROLL
  for (int a = 0; a < D; ++a) {
    slope = slope * (a == along ? taps[a].inside_slope : taps[a].inside);
    poison = a == 0 ? taps[a].poison : poison + taps[a].poison;
  }
  return fill == 0 ? poison : weigh(slope, splat<V>(fill), poison);
}

// sum + the weighted K^D values, which are ordered with x fastest. Along the axis `Along`, if it
// names one, slopes stand in for weights: that gives the derivative.
template <int Along, bool Care = true, int D, int K, int A = D - 1, class V>
STN_INLINE V interpolate(const V* value, const V (&weight)[D][K], const V (&slope)[D][K], V sum) {
  constexpr int step = A == 0 ? 1 : (A == 1 ? K : K * K);
  STN_UNROLL
  for (int k = 0; k < K; ++k) {
    V inner = value[k * step];
    if constexpr (A > 0)
      inner = interpolate<Along, Care, D, K, A - 1>(value + k * step, weight, slope, V{});
    sum = weigh<Care>(A == Along ? slope[A][k] : weight[A][k], inner, sum);
  }
  return sum;
}

constexpr int kValue = -1;  // `Along` for the value itself

}  // namespace stn
