// The vector type of this build, and the arithmetic that the compiler's vector extensions lack.
//
// Comparisons, `mask ? a : b` and + - * / work on Vec as they do on numbers. Include this file
// before kernels/common, whose templates must see these overloads.
#pragma once

#include <limits>
#include <type_traits>
#include <utility>

#include "common/portable.h"

#if defined(STN_AVX512) || defined(STN_AVX2)
#include <immintrin.h>
#elif defined(STN_NEON)
#include <arm_neon.h>
#endif

#define STN_LAMBDA __attribute__((always_inline))

namespace stn {

#if defined(STN_AVX512)
constexpr int kVectorBytes = 64;
#elif defined(STN_AVX2)
constexpr int kVectorBytes = 32;
#elif defined(STN_NEON)
constexpr int kVectorBytes = 16;
#else
constexpr int kVectorBytes = 0;  // one lane
#endif

template <class R>
constexpr int kLanes = kVectorBytes ? kVectorBytes / int(sizeof(R)) : 1;

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

template <class V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;
template <class V>
constexpr int kWidth = sizeof(V) / sizeof(Lane<V>);

// The integer as wide as R.
template <class R>
using Index = std::conditional_t<sizeof(R) == 4, i32, i64>;
template <class R>
using IndexVec = Vec<Index<R>>;

using Floats = Vec<float>;
using Doubles = Vec<double>;

template <class V, class F, int... I>
STN_INLINE V make_lanes(F lane, std::integer_sequence<int, I...>) {
  return V{Lane<V>(lane(I))...};
}
// {lane(0), lane(1), ...}
template <class V, class F>
STN_INLINE V make_lanes(F lane) {
  return make_lanes<V>(lane, std::make_integer_sequence<int, kWidth<V>>{});
}

template <class V>
STN_INLINE V lane_numbers() {
  return make_lanes<V>([](int i) STN_LAMBDA { return i; });
}

#if defined(STN_AVX512) || defined(STN_AVX2)

#if defined(STN_AVX512)
#define STN_X86(name) _mm512_##name
#define STN_ROUND(type) _mm512_roundscale_##type
#else
#define STN_X86(name) _mm256_##name
#define STN_ROUND(type) _mm256_round_##type
#endif
constexpr int kDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
constexpr int kEven = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
STN_INLINE Floats round_down(Floats x) { return STN_ROUND(ps)(x, kDown); }
STN_INLINE Doubles round_down(Doubles x) { return STN_ROUND(pd)(x, kDown); }
STN_INLINE Floats round_even(Floats x) { return STN_ROUND(ps)(x, kEven); }
STN_INLINE Doubles round_even(Doubles x) { return STN_ROUND(pd)(x, kEven); }
STN_INLINE Floats larger(Floats a, Floats b) { return STN_X86(max_ps)(a, b); }
STN_INLINE Doubles larger(Doubles a, Doubles b) { return STN_X86(max_pd)(a, b); }
STN_INLINE Floats smaller(Floats a, Floats b) { return STN_X86(min_ps)(a, b); }
STN_INLINE Doubles smaller(Doubles a, Doubles b) { return STN_X86(min_pd)(a, b); }
STN_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return STN_X86(fmadd_ps)(a, b, c); }
STN_INLINE Doubles mul_add(Doubles a, Doubles b, Doubles c) { return STN_X86(fmadd_pd)(a, b, c); }

#elif defined(STN_NEON)

STN_INLINE Floats round_down(Floats x) { return vrndmq_f32(x); }
STN_INLINE Doubles round_down(Doubles x) { return vrndmq_f64(x); }
STN_INLINE Floats round_even(Floats x) { return vrndnq_f32(x); }
STN_INLINE Doubles round_even(Doubles x) { return vrndnq_f64(x); }
STN_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
STN_INLINE Doubles mul_add(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }

#else

STN_INLINE Floats round_down(Floats x) { return Floats{round_down(x[0])}; }
STN_INLINE Doubles round_down(Doubles x) { return Doubles{round_down(x[0])}; }
STN_INLINE Floats round_even(Floats x) { return Floats{round_even(x[0])}; }
STN_INLINE Doubles round_even(Doubles x) { return Doubles{round_even(x[0])}; }
STN_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
STN_INLINE Doubles mul_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }

#endif

STN_INLINE Floats magnitude(Floats x) { return Floats(Vec<i32>(x) & 0x7fffffff); }
STN_INLINE Doubles magnitude(Doubles x) { return Doubles(Vec<i64>(x) & 0x7fffffffffffffff); }

// Of whole numbers that are not negative and fit.
STN_INLINE Vec<i32> to_index(Floats x) { return __builtin_convertvector(x, Vec<i32>); }
STN_INLINE Vec<i64> to_index(Doubles x) {
  // AVX2 has no such conversion, but adding 2^52 leaves the number in the low bits.
  return Vec<i64>(x + 0x1p52) & 0xfffffffffffff;
}

template <class V>
STN_INLINE bool any_nan(V x) {
#if defined(STN_AVX512)
  if constexpr (sizeof(Lane<V>) == 4)
    return _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q);
  else
    return _mm512_cmp_pd_mask(x, x, _CMP_UNORD_Q);
#elif defined(STN_AVX2)
  return _mm256_movemask_ps(Floats(x != x));
#elif defined(STN_NEON)
  return vmaxvq_u32(uint32x4_t(x != x));
#else
  return x[0] != x[0];
#endif
}

// Whether any lane differs from zero. NaN does.
template <class V>
STN_INLINE bool any_nonzero(V x) {
#if defined(STN_AVX512)
  if constexpr (sizeof(Lane<V>) == 4)
    return _mm512_cmp_ps_mask(x, V{}, _CMP_NEQ_UQ);
  else
    return _mm512_cmp_pd_mask(x, V{}, _CMP_NEQ_UQ);
#elif defined(STN_AVX2)
  return _mm256_movemask_ps(Floats(x != V{}));
#elif defined(STN_NEON)
  return vmaxvq_u32(uint32x4_t(x != V{}));
#else
  return x[0] != 0;
#endif
}

// Of a comparison's result.
STN_INLINE bool all_lanes(Vec<i32> mask) {
#if defined(STN_AVX2)
  return _mm256_movemask_ps(Floats(mask)) == 0xff;
#else
  return !any_nonzero(Floats(~mask));
#endif
}

template <class Pick, class V, int... I>
STN_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::from(I, kWidth<V>)...);
#else
  using Bits = decltype(a < b);
  return __builtin_shuffle(a, b, Bits{Lane<Bits>(Pick::from(I, kWidth<V>))...});
#endif
}

template <int First>
struct EverySecond {
  static constexpr int from(int i, int) { return 2 * i + First; }
};
template <int Half>
struct Zip {
  static constexpr int from(int i, int n) { return (Half * n + i) / 2 + (Half * n + i) % 2 * n; }
};
template <int First>
struct Alternate {
  static constexpr int from(int i, int n) { return i - i % 2 + First + i % 2 * n; }
};
struct Reverse {
  static constexpr int from(int i, int n) { return n - 1 - i; }
};
template <int Distance>
struct Swap {
  static constexpr int from(int i, int) { return i ^ Distance; }
};

// Lane i of the result is lane Pick::from(i, width) of a followed by b.
template <class Pick, class V>
STN_INLINE V shuffle(V a, V b) {
#if defined(STN_AVX2)
  // GCC makes these of two full permutes and a blend, which is slow on AMD.
  constexpr bool evens = std::is_same_v<Pick, EverySecond<0>>,
                 odds = std::is_same_v<Pick, EverySecond<1>>;
  if constexpr (kWidth<V> == 8 && sizeof(V) == 32 && (evens || odds)) {
    const Floats halves = _mm256_shuffle_ps(Floats(a), Floats(b), evens ? 0x88 : 0xdd);
    return V(_mm256_permute4x64_pd(Doubles(halves), 0xd8));
  }
#endif
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kWidth<V>>{});
}

// Lane i of the result is lane from[i] of a followed by b, for a `from` known only at run time.
template <class V>
STN_INLINE V permute(V a, V b, IndexVec<Lane<V>> from) {
#if defined(STN_AVX512)
  const __m512i x = __m512i(a), y = __m512i(b), i = __m512i(from);
  if constexpr (sizeof(Lane<V>) == 4)
    return V(_mm512_permutex2var_epi32(x, i, y));
  else
    return V(_mm512_permutex2var_epi64(x, i, y));
#elif defined(STN_AVX2)
  auto words = from;
  if constexpr (sizeof(Lane<V>) == 8) words = (from << 1) + (from << 33) + (1LL << 32);
  const V x = V(_mm256_permutevar8x32_epi32(__m256i(a), __m256i(words)));
  const V y = V(_mm256_permutevar8x32_epi32(__m256i(b), __m256i(words)));
  return from < kWidth<V> ? x : y;
#elif defined(STN_NEON)
  auto bytes = from;
  if constexpr (sizeof(Lane<V>) == 4)
    bytes = from * 0x04040404 + 0x03020100;
  else
    bytes = from * 0x0808080808080808 + 0x0706050403020100;
  return V(vqtbl2q_u8(uint8x16x2_t{{uint8x16_t(a), uint8x16_t(b)}}, uint8x16_t(bytes)));
#else
  return from[0] ? b : a;
#endif
}

template <class V, int Distance = kWidth<V> / 2>
STN_INLINE Lane<V> sum_lanes(V x) {
  if constexpr (Distance == 0)
    return x[0];
  else
    return sum_lanes<V, Distance / 2>(x + shuffle<Swap<Distance>>(x, x));
}

// Calls body(first, count) over `total` items. All but the last call have the constant count L.
template <int L, class F>
STN_INLINE void for_each_vector(i64 total, F body) {
  i64 first = 0;
  for (; first + L <= total; first += L) body(first, i64(L));
  if (first < total) body(first, total - first);
}

// body(0), ..., body(N - 1), with the argument as a constant.
template <int N, int I = 0, class F>
STN_INLINE void for_each_constant(F body) {
  if constexpr (I < N) {
    body(std::integral_constant<int, I>{});
    for_each_constant<N, I + 1>(body);
  }
}

}  // namespace stn
