// Interpolates output points as weighted sums of input pixels. A `Stencil` (stencil.h) holds the
// offsets and the weights of those pixels.
//
// A pixel with weight 0 must not affect the result, even if it is NaN or infinite. Comparing every
// weight with 0 would double the arithmetic. The sum is therefore first computed without these
// comparisons, and is recomputed by a slower "nan_safe" function only if it is NaN.
#pragma once

#include "cpu/gather.h"
#include "cpu/quads.h"
#include "cpu/stencil.h"

namespace stn {

// Loads the input pixels that are needed to interpolate one SIMD vector of output points, in one
// channel. `stencil` holds the pixels' offsets.
template <class S, class T>
STN_INLINE void fetch_run(const T* plane, PlaneStrides strides, const Stencil<S>& stencil,
                          typename S::V (&value)[S::kTaps]) {
  using R = typename S::R;
  if constexpr (S::kAdjacent && S::K == 4) {
    const i32* offset = lanes_in_memory(stencil.offset[0][0]);
    STN_UNROLL
    for (int k = 0; k < 4; ++k) {
      const T* row = plane + strides.of_row(k);
      Floats four[4];
      if constexpr (kQuads > 0 && std::is_same_v<T, float>) {
        load_transposed([&](int l) STN_LAMBDA { return row + offset[l]; }, four);
      } else {
        gather_pairs<R>(row, offset, four[0], four[1]);
        gather_pairs<R>(row + 2, offset, four[2], four[3]);
      }
      STN_UNROLL
      for (int j = 0; j < 4; ++j) value[4 * k + j] = four[j];
    }
  } else if constexpr (S::kAdjacent) {
    const T* row[S::kTaps / 2];
    STN_UNROLL
    for (int k = 0; k < S::kTaps / 2; ++k) row[k] = plane + strides.of_row(k);
    gather_pairs<R>(row, stencil.offset[0][0], value);
  } else {
    // Each vector of offsets is stored to memory and then read back lane by lane. Such a read must
    // wait for the store to finish. Store all the offsets before reading any of them, so that this
    // wait happens only once.
    IndexVec<R> offset[S::kTaps];
    if (S::K == 4 && stencil.has_contiguous_rows()) {
      const T* halves[2] = {plane, plane + 2};
      for (int tap = 0; tap < S::kTaps; tap += 4) offset[tap] = stencil.tap_offset(tap);
#pragma GCC unroll 1
      for (int tap = 0; tap < S::kTaps; tap += 4) gather_pairs<R>(halves, offset[tap], value + tap);
      return;
    }
    for (int tap = 0; tap < S::kTaps; ++tap) offset[tap] = stencil.tap_offset(tap);
#pragma GCC unroll 1
    for (int tap = 0; tap < S::kTaps; ++tap)
      value[tap] = gather<R>(plane, lanes_in_memory(offset[tap]));
  }
}

template <int Along, int D, int K, class V>
__attribute__((noinline, cold)) V interpolate_nan_safe(const V* value, const V (&weight)[D][K],
                                                       const V (&slope)[D][K], V sum) {
  return interpolate<Along>(value, weight, slope, sum);
}

// A copy of a value, for passing to a rarely called function that handles NaNs. Passing the
// original by address would force it into memory. With a copy, the compiler can keep the original
// in registers when that function is not called.
template <class T>
struct Spilled {
  T copy;
  STN_INLINE explicit Spilled(const T& original) { memcpy(&copy, &original, sizeof copy); }
};

template <int D, int K, int N, class V>
STN_INLINE V interpolate_value(const V (&value)[N], const V (&weight)[D][K], V background) {
  const V sum = interpolate<kValue, false>(value, weight, weight, background);
  if (__builtin_expect(!any_nan(sum), 1)) return sum;
  const Spilled weights(weight);
  return interpolate_nan_safe<kValue>(Spilled(value).copy, weights.copy, weights.copy, background);
}

template <class S, class T>
__attribute__((noinline, cold)) typename S::V sample_run_nan_safe(const T* plane,
                                                                  PlaneStrides strides,
                                                                  const Stencil<S>& stencil) {
  typename S::V value[S::kTaps];
  fetch_run(plane, strides, stencil, value);
  return interpolate<kValue>(value, stencil.weight, stencil.weight, stencil.background);
}

// Returns the interpolated values of one vector of output points, in one channel. If a result is
// NaN, a slower function repeats the work and skips pixels of weight 0. That function loads the
// pixels again, so that this one does not have to keep them in registers.
template <class S, class T>
STN_INLINE typename S::V sample_run(const T* plane, PlaneStrides strides,
                                    const Stencil<S>& stencil) {
  typename S::V value[S::kTaps];
  fetch_run(plane, strides, stencil, value);
  const auto sum =
      interpolate<kValue, false>(value, stencil.weight, stencil.weight, stencil.background);
  return __builtin_expect(any_nan(sum), 0) ? sample_run_nan_safe(plane, strides, stencil) : sum;
}

// For each axis a, adds to sum[a] the derivative of the interpolated value along that axis,
// multiplied by the output gradient g.
template <class S, class V>
STN_INLINE void add_derivatives(const V (&value)[S::kTaps], const V (&weight)[S::D][S::K],
                                const Slopes<S>& slopes, V g, V* sum) {
  V next[S::D], all;
  for_each_constant<S::D>([&](auto a) STN_LAMBDA {
    next[a] =
        mul_add(interpolate<a, false>(value, weight, slopes.tap, slopes.background[a]), g, sum[a]);
    all = a == 0 ? next[a] : all + next[a];
  });
  if (__builtin_expect(any_nan(all), 0)) {
    const Spilled values(value);
    const Spilled weights(weight);
    const Spilled taps(slopes.tap);
    for_each_constant<S::D>([&](auto a) STN_LAMBDA {
      next[a] = add_weighted(
          interpolate_nan_safe<a>(values.copy, weights.copy, taps.copy, slopes.background[a]), g,
          sum[a]);
    });
  }
  STN_UNROLL
  for (int a = 0; a < S::D; ++a) sum[a] = next[a];
}

// The offsets and weights of a single output point. The weights are broadcast to all lanes, so that
// one vector can process several channels of the point.
template <class S>
struct Point {
  using V = typename S::V;
  using R = typename S::R;
  static constexpr int D = S::D, K = S::K;

  Index<R> offset[D][K];
  V weight[D][K];

  STN_INLINE Point(const Stencil<S>& stencil, int lane) {
    STN_UNROLL
    for (int i = 0; i < D * K; ++i) {
      offset[i / K][i % K] = S::kOneOffset && i > 0 ? 0 : stencil.offset[i / K][i % K][lane];
      weight[i / K][i % K] = splat<V>(stencil.weight[i / K][i % K][lane]);
    }
  }

  STN_INLINE i64 tap_offset(int tap) const {
    i64 sum = 0;
    STN_UNROLL
    for (int a = 0; a < D; ++a) sum += offset[a][S::along(tap, a)];
    return sum;
  }

  template <class T>
  STN_INLINE void fetch(const T* channel, i64 count, V (&value)[S::kTaps]) const {
    STN_UNROLL
    for (int tap = 0; tap < S::kTaps; ++tap) value[tap] = load<R>(channel + tap_offset(tap), count);
  }
};

}  // namespace stn
