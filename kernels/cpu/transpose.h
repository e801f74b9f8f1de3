// Converts between planes, which hold one channel each, and vectors that hold one pixel each, with
// a channel in every lane.
#pragma once

#include "cpu/quads.h"

namespace stn {

// A shuffle pattern that moves whole quads (groups of four lanes). It takes the even quads of both
// vectors if First is 0, and their odd quads if First is 1.
template <int First>
struct EverySecondQuad {
  static constexpr int from(int i, int) { return (i / 4 * 2 + First) * 4 + i % 4; }
};

// Transposes a square matrix in place, so that lane j of x[i] becomes lane i of x[j].
template <class V, int L>
STN_INLINE void transpose(V (&x)[L]) {
  constexpr int kGroups = L / 4;
  STN_UNROLL
  for (int i = 0; i < kGroups; ++i) transpose_quads(reinterpret_cast<V(&)[4]>(x[4 * i]));
  STN_UNROLL
  for (int round = 1; round < kGroups; round *= 2) {
    V y[L];
    STN_UNROLL
    for (int i = 0; i < L / 2; ++i) {
      const int from = i / 4 * 8 + i % 4;
      y[i] = shuffle<EverySecondQuad<0>>(x[from], x[from + 4]);
      y[i + L / 2] = shuffle<EverySecondQuad<1>>(x[from], x[from + 4]);
    }
    STN_UNROLL
    for (int i = 0; i < L; ++i) x[i] = y[i];
  }
}

// Calls body(first) for groups of N consecutive indices that cover [0, total), where total >= N.
// The last group may overlap the one before it, so that no group is partial.
template <int N, class F>
STN_INLINE void for_each_full_group(i64 total, F body) {
  for (i64 first = 0; first < total; first += N) body(smaller(first, total - N));
}

// Sets lane l of cells[i] to planes[l * stride + i], for each i < pixels. `pixels` must be at least
// 4, and there must be a plane for every lane.
STN_INLINE void planes_to_lanes(const float* planes, i64 stride, i64 pixels, Floats* cells) {
  for_each_full_group<4>(pixels, [&](i64 i) STN_LAMBDA {
    Floats four[4];
    const float* from = planes + i;
    load_transposed([&](int l) STN_LAMBDA { return from + l * stride; }, four);
    STN_UNROLL
    for (int k = 0; k < 4; ++k) cells[i + k] = four[k];
  });
}

}  // namespace stn
