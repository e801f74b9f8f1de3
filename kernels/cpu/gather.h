// Loading a vector from scattered places.
//
// These use ordinary loads. Gather instructions fetch one pixel per load where we fetch two, and
// are microcoded on AMD.
#pragma once

#include "cpu/memory.h"

namespace stn {

// The lanes of a vector that lives in memory. Reading them back one at a time is much cheaper
// than the extractions that the compiler would use if it saw where they came from, or than the
// spills that come of keeping them in registers for a second row.
template <class V>
STN_INLINE const Lane<V>* lanes_in_memory(const V& x) {
  const Lane<V>* lanes = reinterpret_cast<const Lane<V>*>(&x);
  asm volatile("" : "+r"(lanes) : "m"(x));
  return lanes;
}

// Lane i holds the `Word` that starts at from[offset[i]].
template <class V, class Word = Lane<V>, class T, class I>
STN_INLINE V gather_words(const T* from, const I* offset) {
  return make_lanes<V>([&](int i) STN_LAMBDA {
    Word word;
    memcpy(&word, from + offset[i], sizeof word);
    return word;
  });
}

template <class R, class T>
STN_INLINE Vec<R> gather(const T* from, const Index<R>* offset) {
  return widen<R, T>(gather_words<Vec<Raw<T>, kLanes<R>>>(from, offset));
}

// from[offset[i]] and from[offset[i] + 1], with one load for both.
template <class R, class T>
STN_INLINE void gather_pairs(const T* from, const Index<R>* offset, Vec<R>& left, Vec<R>& right) {
  constexpr int L = kLanes<R>;
  if constexpr (L == 1 || sizeof(R) == 8) {
    left = gather<R>(from, offset);
    right = gather<R>(from + 1, offset);
  } else if constexpr (sizeof(T) == 4) {
    const Floats low = Floats(gather_words<Doubles>(from, offset));
    const Floats high = Floats(gather_words<Doubles>(from, offset + L / 2));
    left = shuffle<EverySecond<0>>(low, high);
    right = shuffle<EverySecond<1>>(low, high);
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

}  // namespace stn
