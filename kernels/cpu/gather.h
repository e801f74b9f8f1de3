// Functions that fill a SIMD vector with values from scattered memory addresses.
//
// These functions use ordinary loads instead of the processor's gather instructions. A gather
// instruction fetches one pixel per memory access, whereas an ordinary load can fetch two adjacent
// pixels. On AMD processors, gather instructions are also microcoded, and therefore slow.
#pragma once

#include "cpu/memory.h"

namespace stn {

// Forces the vector x into memory, and returns a pointer to its lanes (elements). Loading single
// lanes from memory is much faster than the extract instructions that the compiler would otherwise
// use. This function also stops the compiler from keeping each lane in its own register for later
// use, which would cause register spills.
template <class V>
STN_INLINE const Lane<V>* lanes_in_memory(const V& x) {
  const Lane<V>* lanes = reinterpret_cast<const Lane<V>*>(&x);
  asm volatile("" : "+r"(lanes) : "m"(x));
  return lanes;
}

template <class Word>
STN_INLINE Word word_at(const void* from) {
  Word word;
  memcpy(&word, from, sizeof word);
  return word;
}

// Returns a vector whose lane i is loaded from the address `from + offset[i]`. If a lane has more
// bytes than T, the lane receives several consecutive elements of `from`.
template <class V, class T, class I>
STN_INLINE V gather_words(const T* from, const I* offset) {
  return make_lanes<V>([&](int i) STN_LAMBDA { return word_at<Lane<V>>(from + offset[i]); });
}

#if defined(STN_AVX512)
STN_INLINE Floats join_halves(__m256 low, __m256 high) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
}
#elif defined(STN_AVX2)
STN_INLINE Floats join_halves(__m256 whole, __m256) { return whole; }
#endif

#if defined(STN_AVX2) || defined(STN_AVX512)
// Returns x with one lane replaced by the eight bytes at `from`.
template <int Lane>
STN_INLINE __m256d with_word(__m256d x, const void* from) {
#if defined(STN_AVX512)
  // Use inline assembly to get a single instruction. Compilers emit two instructions for the
  // equivalent intrinsic.
  asm("vbroadcastsd %1, %0%{%2%}"
      : "+v"(x)
      : "m"(*static_cast<const char (*)[8]>(from)), "Yk"(__mmask8(1 << Lane)));
  return x;
#else
  return _mm256_blend_pd(x, _mm256_set1_pd(word_at<double>(from)), 1 << Lane);
#endif
}
#endif

// Returns a vector whose lane i holds the four bytes at `from + offset[i]`.
template <class T, class I>
STN_INLINE Floats gather_four_bytes(const T* from, const I* offset) {
#if defined(STN_AVX2) || defined(STN_AVX512)
  const auto eight = [&](const I* at) STN_LAMBDA {
    const auto one = [&](int i) STN_LAMBDA { return _mm256_set1_ps(word_at<float>(from + at[i])); };
    const auto two = [&](int i) STN_LAMBDA { return _mm256_blend_ps(one(i), one(i + 1), 0xaa); };
    return _mm256_blend_ps(_mm256_blend_ps(two(0), two(2), 0xcc),
                           _mm256_blend_ps(two(4), two(6), 0xcc), 0xf0);
  };
  return join_halves(eight(offset), eight(offset + kLanes<float> - 8));
#else
  return gather_words<Floats>(from, offset);
#endif
}

// Extracts byte B from each 32-bit lane, and converts it to float.
template <int B>
STN_INLINE Floats byte_of(Floats words) {
#if defined(STN_AVX512) || defined(STN_AVX2)
  // The byte shuffle writes zero wherever the index has its top bit set (0x80).
  const auto pick =
      make_lanes<Vec<u32>>([](int l) STN_LAMBDA { return 0x80808000 + l % 4 * 4 + B; });
  using Register = decltype(STN_X86(set1_epi32)(0));
  return convert<float>(Vec<i32>(STN_X86(shuffle_epi8)(Register(words), Register(pick))));
#else
  return convert<float>(Vec<i32>(Vec<u32>(words) >> 8 * B & 0xff));
#endif
}

template <class R, class T, class I>
STN_INLINE Vec<R> gather(const T* from, const I* offset) {
  if constexpr (std::is_same_v<R, float> && std::is_same_v<T, float>)
    return gather_four_bytes(from, offset);
  else
    return widen<R, T>(gather_words<Vec<Raw<T>, kLanes<R>>>(from, offset));
}

// Sets lane i of `left` to from[offset[i]] and lane i of `right` to from[offset[i] + 1], with one
// load for both where possible. For float32, the overload below uses gather_eight_bytes instead.
template <class R, class T>
STN_INLINE void gather_pairs(const T* from, const Index<R>* offset, Vec<R>& left, Vec<R>& right) {
  constexpr int L = kLanes<R>;
  if constexpr (L == 1 || (sizeof(R) == 8 && sizeof(T) < 8)) {
    left = gather<R>(from, offset);
    right = gather<R>(from + 1, offset);
  } else if constexpr (sizeof(T) == 8) {
    // Load the pairs of the even lanes into one vector, and those of the odd lanes into another.
    const auto pairs = [&](int first) STN_LAMBDA {
#if defined(STN_AVX512)
      const auto two = [&](int i) STN_LAMBDA {
        return _mm256_loadu2_m128d(from + offset[i + 2], from + offset[i]);
      };
      return Doubles(_mm512_insertf64x4(_mm512_castpd256_pd512(two(first)), two(first + 4), 1));
#elif defined(STN_AVX2)
      return Doubles(_mm256_loadu2_m128d(from + offset[first + 2], from + offset[first]));
#else
      return load_raw<Doubles>(from + offset[first]);
#endif
    };
    const Doubles even = pairs(0), odd = pairs(1);
    left = shuffle<Alternate<0>>(even, odd);
    right = shuffle<Alternate<1>>(even, odd);
  } else if constexpr (std::is_same_v<T, BFloat>) {
    const Vec<u32> pairs = gather_words<Vec<u32>>(from, offset);
    left = Floats(pairs << 16);
    right = Floats(pairs & 0xffff0000);
  } else if constexpr (std::is_same_v<T, Half>) {
    const Vec<i32> pairs = gather_words<Vec<i32>>(from, offset);
    left = widen<R, T>(convert<u16>(pairs));
    right = widen<R, T>(convert<u16>(pairs >> 16));
  } else {
    const Vec<i32> pairs = convert<i32>(gather_words<Vec<u16, L>>(from, offset));
    left = convert<R>(pairs & 0xff);
    right = convert<R>(pairs >> 8);
  }
}

// For each row k and lane i, loads the eight bytes at row[k] + offsets[i]. The first four bytes go
// to lane i of value[2 * k], and the last four go to lane i of value[2 * k + 1].
template <class T, int Rows>
STN_INLINE void gather_eight_bytes(const T* (&row)[Rows], const Vec<i32>& offsets, Floats* value) {
#if defined(STN_AVX2) || defined(STN_AVX512)
  // Insert each eight-byte value with a broadcast and a blend instruction, because these do not
  // occupy the processor's shuffle units. The first 256-bit vector gets the values for lanes 0, 1,
  // 4 and 5, and the second gets those for lanes 2, 3, 6 and 7. With this order, the final shuffles
  // need not move any value between the 128-bit parts of a vector.
  constexpr int kParts = kLanes<float> / 4;
  __m256 four[Rows][kParts];
  STN_UNROLL
  for (int part = 0; part < kParts; ++part) {
    const i32* offset = lanes_in_memory(offsets) + part % 2 * 2 + part / 2 * 8;
    STN_UNROLL
    for (int k = 0; k < Rows; ++k) {
      __m256d pairs = _mm256_set1_pd(word_at<double>(row[k] + offset[0]));
      pairs = with_word<1>(pairs, row[k] + offset[1]);
      pairs = with_word<2>(pairs, row[k] + offset[4]);
      four[k][part] = __m256(with_word<3>(pairs, row[k] + offset[5]));
    }
  }
  STN_UNROLL
  for (int k = 0; k < Rows; ++k) {
    const Floats low = join_halves(four[k][0], four[k][kParts - 2]),
                 high = join_halves(four[k][1], four[k][kParts - 1]);
    value[2 * k] = STN_X86(shuffle_ps)(low, high, 0x88);
    value[2 * k + 1] = STN_X86(shuffle_ps)(low, high, 0xdd);
  }
#else
  STN_UNROLL
  for (int k = 0; k < Rows; ++k) {
    const i32* offset = lanes_in_memory(offsets);
#if defined(STN_NEON)
    const Floats low = Floats(gather_words<Doubles>(row[k], offset));
    const Floats high = Floats(gather_words<Doubles>(row[k], offset + 2));
    value[2 * k] = shuffle<EverySecond<0>>(low, high);
    value[2 * k + 1] = shuffle<EverySecond<1>>(low, high);
#else
    memcpy(value + 2 * k, row[k] + *offset, 8);
#endif
  }
#endif
}

// Loads a pair of adjacent elements at each offset, in several rows. For row[k], the left elements
// go to value[2 * k] and the right elements go to value[2 * k + 1].
template <class R, class T, int Rows>
STN_INLINE void gather_pairs(const T* (&row)[Rows], const IndexVec<R>& offsets, Vec<R>* value) {
  if constexpr (sizeof(R) == 4 && sizeof(T) == 4) {
    gather_eight_bytes(row, offsets, value);
  } else {
    STN_UNROLL
    for (int k = 0; k < Rows; ++k)
      gather_pairs<R>(row[k], lanes_in_memory(offsets), value[2 * k], value[2 * k + 1]);
  }
}

}  // namespace stn
