// Operations that treat a vector as a sequence of quads. A quad is a group of four floats. Shuffles
// are fastest when they stay within each quad.
#pragma once

#include "cpu/memory.h"

namespace stn {

using Quad = Vec<float, 4>;
constexpr int kQuads = kLanes<float> / 4;  // groups of four floats per vector; 0 without SIMD

// Returns a vector whose i-th group of four floats is loaded from the address from(i).
template <class F>
STN_INLINE Floats join_quads(F from) {
#if defined(STN_AVX512)
  __m512 x = _mm512_castps128_ps512(_mm_loadu_ps(from(0)));
  x = _mm512_mask_broadcast_f32x4(x, 0x00f0, _mm_loadu_ps(from(1)));
  x = _mm512_mask_broadcast_f32x4(x, 0x0f00, _mm_loadu_ps(from(2)));
  return _mm512_mask_broadcast_f32x4(x, 0xf000, _mm_loadu_ps(from(3)));
#elif defined(STN_AVX2)
  return _mm256_loadu2_m128(from(1), from(0));
#else
  return load_raw<Floats>(from(0));
#endif
}

template <int I, class V>
STN_INLINE Quad quad_of(V x) {
#if defined(STN_AVX512)
  return _mm512_extractf32x4_ps(x, I);
#elif defined(STN_AVX2)
  return I == 0 ? _mm256_castps256_ps128(x) : _mm256_extractf128_ps(x, 1);
#else
  return x;
#endif
}

// A shuffle pattern that interleaves two vectors within each quad (group of four lanes). It takes
// `Size` lanes from the first vector, then `Size` lanes from the second, and so on. If Half is 0,
// it reads lanes 0 and 1 of each quad. If Half is 1, it reads lanes 2 and 3.
template <int Size, int Half>
struct ZipQuads {
  static constexpr int from(int i, int n) {
    return i / 4 * 4 + 2 * Half + (Size == 1 ? i % 4 / 2 : i % 2) + i / Size % 2 * n;
  }
};

// Transposes 4x4 matrices in place. Row j of the first matrix is in lanes 0 to 3 of x[j], row j of
// the second matrix is in lanes 4 to 7, and so on.
template <class V>
STN_INLINE void transpose_quads(V (&x)[4]) {
  const V low[2] = {shuffle<ZipQuads<1, 0>>(x[0], x[1]), shuffle<ZipQuads<1, 0>>(x[2], x[3])};
  const V high[2] = {shuffle<ZipQuads<1, 1>>(x[0], x[1]), shuffle<ZipQuads<1, 1>>(x[2], x[3])};
  x[0] = shuffle<ZipQuads<2, 0>>(low[0], low[1]);
  x[1] = shuffle<ZipQuads<2, 1>>(low[0], low[1]);
  x[2] = shuffle<ZipQuads<2, 0>>(high[0], high[1]);
  x[3] = shuffle<ZipQuads<2, 1>>(high[0], high[1]);
}

// Loads four consecutive floats from the address from(l) for each lane l. Float j goes to lane l of
// x[j].
template <class F>
STN_INLINE void load_transposed(F from, Floats (&x)[4]) {
  for_each_constant<4>([&](auto k) STN_LAMBDA {
    x[k] = join_quads([&](int i) STN_LAMBDA { return from(4 * i + k); });
  });
  transpose_quads(x);
}

// Calls to(l, quad) for each lane l, where `quad` is {x[0][l], x[1][l], x[2][l], x[3][l]}. This is
// the inverse of load_transposed. It overwrites x.
template <class F>
STN_INLINE void store_transposed(Floats (&x)[4], F to) {
  transpose_quads(x);
  for_each_constant<kLanes<float>>([&](auto l) STN_LAMBDA { to(l, quad_of<l / 4>(x[l % 4])); });
}

// Returns a vector whose lane 4 * i + k is the sum of the four lanes of quad i in x[k].
template <class V>
STN_INLINE V sum_quads(const V (&x)[4]) {
  const V first = shuffle<ZipQuads<1, 0>>(x[0], x[1]) + shuffle<ZipQuads<1, 1>>(x[0], x[1]);
  const V second = shuffle<ZipQuads<1, 0>>(x[2], x[3]) + shuffle<ZipQuads<1, 1>>(x[2], x[3]);
  return shuffle<ZipQuads<2, 0>>(first, second) + shuffle<ZipQuads<2, 1>>(first, second);
}

}  // namespace stn
