// The element types of tensors, and their conversion to and from the SIMD vector types in which the
// kernels compute.
#pragma once

#include "cpu/lanes.h"

#include "common/params.h"

namespace stn {

struct Half {
  u16 bits;
};
struct BFloat {
  u16 bits;
};

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Half> || std::is_same_v<T, BFloat>;

// The lane type of a SIMD vector that holds elements of type T exactly as they are stored in
// memory. It is u16 for the 16-bit float types, and T for all other types.
template <class T>
using Raw = std::conditional_t<kIsHalf<T>, u16, T>;

// The type in which to compute with elements of type T: float for 16-bit floats, i32 for 8-bit and
// 16-bit integers, and otherwise T itself.
template <class T>
using Compute = std::conditional_t<kIsHalf<T>, float, std::conditional_t<(sizeof(T) < 4), i32, T>>;

template <class T>
struct Tag {
  using type = T;
};

// Calls body(Tag<T>{}), where T is the C++ type of the floating-point `dtype`.
template <class F>
STN_INLINE void with_float(i64 dtype, F body) {
  switch (dtype) {
    case kFloat32:
      return body(Tag<float>{});
    case kFloat64:
      return body(Tag<double>{});
    case kFloat16:
      return body(Tag<Half>{});
    case kBFloat16:
      return body(Tag<BFloat>{});
  }
}

inline float half_to_float(u16 half) {
  const u32 sign = u32(half & 0x8000) << 16, rest = u32(half & 0x7fff) << 13;
  if (rest >= 0x0f800000) return bit_cast<float>(sign | 0x7f800000 | rest);
  if (rest < 0x00800000) return bit_cast<float>(sign | bit_cast<u32>((half & 0x3ff) * 0x1p-24f));
  return bit_cast<float>(sign | (rest + 0x38000000));
}

inline u16 float_to_half(float x) {
  const u32 sign = bit_cast<u32>(x) >> 16 & 0x8000, rest = bit_cast<u32>(x) & 0x7fffffff;
  if (rest > 0x7f800000) return u16(sign | 0x7e00);
  if (rest >= 0x477ff000) return u16(sign | 0x7c00);
  if (rest < 0x38800000) return u16(sign | u32(round_even(magnitude(x) * 0x1p24f)));
  return u16(sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13);
}

// Converts each lane to type To, as a cast would. The intrinsics are needed because GCC would
// otherwise convert each half of the vector separately.
template <class To, class V>
STN_INLINE Vec<To, kWidth<V>> convert(V x) {
  using From = Lane<V>;
  using Result = Vec<To, kWidth<V>>;
  constexpr bool full = kWidth<V> == kLanes<i32>;
  [[maybe_unused]] constexpr bool widens = full && std::is_same_v<To, i32>;
  [[maybe_unused]] constexpr bool narrows = full && std::is_same_v<From, i32>;
#if defined(STN_AVX512)
  if constexpr (widens && std::is_same_v<From, u16>)
    return Result(_mm512_cvtepu16_epi32(__m256i(x)));
  if constexpr (widens && std::is_same_v<From, i16>)
    return Result(_mm512_cvtepi16_epi32(__m256i(x)));
  if constexpr (widens && std::is_same_v<From, u8>) return Result(_mm512_cvtepu8_epi32(__m128i(x)));
  if constexpr (narrows && sizeof(To) == 2) return Result(_mm512_cvtepi32_epi16(__m512i(x)));
  if constexpr (narrows && sizeof(To) == 1) return Result(_mm512_cvtepi32_epi8(__m512i(x)));
#elif defined(STN_AVX2)
  if constexpr (widens && std::is_same_v<From, u16>)
    return Result(_mm256_cvtepu16_epi32(__m128i(x)));
  if constexpr (widens && std::is_same_v<From, i16>)
    return Result(_mm256_cvtepi16_epi32(__m128i(x)));
  if constexpr (widens && std::is_same_v<From, u8>) {
    return Result(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<i64>(x))));
  }
  if constexpr (narrows && sizeof(To) <= 2) {
    const __m256i low = __m256i(x & (sizeof(To) == 2 ? 0xffff : 0xff));
    const __m128i words =
        _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    if constexpr (sizeof(To) == 2)
      return Result(words);
    else
      return bit_cast<Result>(_mm_cvtsi128_si64(_mm_packus_epi16(words, words)));
  }
#endif
  return __builtin_convertvector(x, Result);
}

// Converts a vector of stored elements of type T to the computation type R.
template <class R, class T>
STN_INLINE Vec<R> widen(Vec<Raw<T>, kLanes<R>> raw) {
  if constexpr (std::is_same_v<T, BFloat>) {
    using Words = Vec<u32, kLanes<R>>;
    return convert<R>(Vec<float, kLanes<R>>(Words(convert<i32>(raw)) << 16));
  } else if constexpr (std::is_same_v<T, Half>) {
#if defined(STN_AVX512)
    if constexpr (std::is_same_v<R, float>) return _mm512_cvtph_ps(__m256i(raw));
#elif defined(STN_AVX2)
    if constexpr (std::is_same_v<R, float>) return _mm256_cvtph_ps(__m128i(raw));
#elif defined(STN_NEON)
    if constexpr (std::is_same_v<R, float>) return vcvt_f32_f16(float16x4_t(raw));
#endif
    return make_lanes<Vec<R>>([&](int i) STN_LAMBDA { return half_to_float(raw[i]); });
  } else if constexpr (sizeof(T) < 4) {
    return convert<R>(convert<i32>(raw));
  } else {
    return convert<R>(raw);
  }
}

// Converts a vector to the storage type T, rounding to the nearest value with ties to even. A
// conversion from floating point to uint8 also clamps to [0, 255].
template <class T, class V>
STN_INLINE Vec<Raw<T>, kWidth<V>> narrow(V x) {
  using R = Lane<V>;
  using Result = Vec<Raw<T>, kWidth<V>>;
  if constexpr (std::is_same_v<T, BFloat>) {
    using Words = Vec<u32, kWidth<V>>;
    const auto single = convert<float>(x);
    const Words bits = Words(single);
    const Words rounded = single == single ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
    return convert<u16>(Vec<i32, kWidth<V>>(rounded >> 16));
  } else if constexpr (std::is_same_v<T, Half>) {
#if defined(STN_AVX512) || defined(STN_AVX2)
    if constexpr (std::is_same_v<R, float>)
      return Result(STN_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(STN_NEON)
    if constexpr (std::is_same_v<R, float>) return Result(vcvt_f16_f32(x));
#endif
    return make_lanes<Result>([&](int i) STN_LAMBDA { return float_to_half(float(x[i])); });
  } else if constexpr (std::is_same_v<T, u8> && std::is_floating_point_v<R>) {
    return convert<u8>(convert<i32>(round_even(smaller(larger(x, V{}), splat<V>(R(255))))));
  } else {
    return convert<T>(x);
  }
}

// `read` and `write` load and store a single element, with type conversion.
template <class R, class T>
STN_INLINE R read(const T* from) {
  if constexpr (std::is_same_v<T, Half>)
    return half_to_float(from->bits);
  else if constexpr (std::is_same_v<T, BFloat>)
    return bit_cast<float>(u32(from->bits) << 16);
  else
    return R(*from);
}

template <class T, class R>
STN_INLINE void write(T* to, R x) {
  if constexpr (kIsHalf<T>)
    to->bits = narrow<T>(splat<Floats>(float(x)))[0];
  else
    *to = T(x);
}

}  // namespace stn
