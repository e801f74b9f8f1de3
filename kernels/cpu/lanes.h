// The SIMD vector type of this build, and the operations that the compiler's vector extensions
// lack. A lane is one element of a vector.
//
// Comparisons, `mask ? a : b` and + - * / work on a Vec as they do on scalars. Include this file
// before the headers in kernels/common, because their templates must see these overloads.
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
constexpr int kVectorBytes = 0;  // the scalar build, whose vectors have one lane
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

// The signed integer type with the same size as R.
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
// Returns the vector {lane(0), lane(1), ...}.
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

// Converts each lane to an integer. The values must be non-negative whole numbers that fit in the
// integer type.
STN_INLINE Vec<i32> to_index(Floats x) { return __builtin_convertvector(x, Vec<i32>); }
STN_INLINE Vec<i64> to_index(Doubles x) {
  // AVX2 cannot convert double to int64. Adding 2^52 puts the integer in the mantissa's low bits.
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

// Returns whether any lane is nonzero. NaN counts as nonzero.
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

// Returns whether every lane of `mask`, the result of a vector comparison, is true.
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

// The following structs are patterns for `shuffle`. Each `from(i, n)` returns the input lane that
// goes to output lane i, for vectors of n lanes.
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

// Returns a vector whose lane i is lane Pick::from(i, width) of the concatenation of a and b.
template <class Pick, class V>
STN_INLINE V shuffle(V a, V b) {
#if defined(STN_AVX2)
  // Use explicit intrinsics to select the even or odd lanes. GCC would otherwise emit two full
  // permutes and a blend, which is slow on AMD processors.
  constexpr bool evens = std::is_same_v<Pick, EverySecond<0>>,
                 odds = std::is_same_v<Pick, EverySecond<1>>;
  if constexpr (kWidth<V> == 8 && sizeof(V) == 32 && (evens || odds)) {
    const Floats halves = _mm256_shuffle_ps(Floats(a), Floats(b), evens ? 0x88 : 0xdd);
    return V(_mm256_permute4x64_pd(Doubles(halves), 0xd8));
  }
#endif
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kWidth<V>>{});
}

// Returns a vector whose lane i is lane from[i] of the concatenation of a and b. Unlike `shuffle`,
// it accepts indices that are known only at run time.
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

// Calls body(first, count) for each group of L elements in [0, total). Only the last group can be
// shorter, so the compiler sees a constant count in all other calls.
template <int L, class F>
STN_INLINE void for_each_vector(i64 total, F body) {
  i64 first = 0;
  for (; first + L <= total; first += L) body(first, i64(L));
  if (first < total) body(first, total - first);
}

// Calls body(0), ..., body(N - 1), passing each number as a compile-time constant.
template <int N, int I = 0, class F>
STN_INLINE void for_each_constant(F body) {
  if constexpr (I < N) {
    body(std::integral_constant<int, I>{});
    for_each_constant<N, I + 1>(body);
  }
}

}  // namespace stn
