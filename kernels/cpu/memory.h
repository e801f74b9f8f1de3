// Loads and stores of vectors. These functions never access memory beyond the requested elements.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "cpu/elements.h"

namespace stn {

// Stores the first `count` lanes of x, where `count` is less than the vector's width. The lanes are
// written in pieces whose sizes are powers of two, because masked stores are slow without AVX-512.
template <class V>
STN_INLINE void store_partial(char* to, V x, i64 count) {
  if constexpr (kWidth<V> > 1) {
    Vec<Lane<V>, kWidth<V> / 2> low, high;
    memcpy(&low, &x, sizeof low);
    memcpy(&high, reinterpret_cast<char*>(&x) + sizeof low, sizeof high);
    if (count & kWidth<V> / 2) {
      memcpy(to, &low, sizeof low);
      to += sizeof low;
      low = high;
    }
    store_partial(to, low, count);
  }
}

template <class V>
__attribute__((noinline)) V load_partial(const char* from, i64 count) {
  return make_lanes<V>([&](int i) STN_LAMBDA {
    Lane<V> lane{};
    if (i < count) memcpy(&lane, from + i * sizeof lane, sizeof lane);
    return lane;
  });
}

// Loads `count` elements into the first lanes, and sets the other lanes to zero. If `count` exceeds
// the vector's width, all lanes are loaded. If it is negative, nothing is loaded.
template <class V>
STN_INLINE V load_raw(const void* from, i64 count = kWidth<V>) {
  V x;
  if (__builtin_expect(count >= kWidth<V>, 1)) {
    memcpy(&x, from, sizeof x);
    return x;
  }
#if defined(STN_AVX512)
  const u64 mask = _bzhi_u64(~0ULL, int(larger<i64>(count, 0) * sizeof(Lane<V>)));
  if constexpr (sizeof x == 64) return V(_mm512_maskz_loadu_epi8(mask, from));
  if constexpr (sizeof x == 32) return V(_mm256_maskz_loadu_epi8(__mmask32(mask), from));
  if constexpr (sizeof x == 16) return V(_mm_maskz_loadu_epi8(__mmask16(mask), from));
#elif defined(STN_AVX2)
  if constexpr (sizeof x == 32 && sizeof(Lane<V>) >= 4) {
    const Vec<i32> mask = lane_numbers<Vec<i32>>() / i32(sizeof(Lane<V>) / 4) < i32(count);
    return V(_mm256_maskload_ps(static_cast<const float*>(from), __m256i(mask)));
  }
#endif
  return load_partial<V>(static_cast<const char*>(from), count);
}

template <class V>
STN_INLINE void store_raw(void* to, V x, i64 count = kWidth<V>) {
  if (__builtin_expect(count >= kWidth<V>, 1)) {
    memcpy(to, &x, sizeof x);
    return;
  }
  if (count <= 0) return;
#if defined(STN_AVX512)
  const u64 mask = _bzhi_u64(~0ULL, int(count * sizeof(Lane<V>)));
  if constexpr (sizeof x == 64) return _mm512_mask_storeu_epi8(to, mask, __m512i(x));
  if constexpr (sizeof x == 32) return _mm256_mask_storeu_epi8(to, __mmask32(mask), __m256i(x));
  if constexpr (sizeof x == 16) return _mm_mask_storeu_epi8(to, __mmask16(mask), __m128i(x));
#endif
  store_partial(static_cast<char*>(to), x, count);
}

template <class R, class T>
STN_INLINE Vec<R> load(const T* from, i64 count = kLanes<R>) {
  return widen<R, T>(load_raw<Vec<Raw<T>, kLanes<R>>>(from, count));
}

template <class T, class V>
STN_INLINE void store(T* to, V x, i64 count = kWidth<V>) {
  store_raw(to, narrow<T>(x), count);
}

template <class R, class T>
__attribute__((noinline)) Vec<R> load_noncontiguous(const T* from, i64 stride, i64 count) {
  using V = Vec<R>;
  using Lanes = Vec<Raw<T>, kLanes<R>>;
  if (stride == 0) return lane_numbers<V>() < R(count) ? splat<V>(read<R>(from)) : V{};
  if (count >= kLanes<R>) {
    return widen<R, T>(
        make_lanes<Lanes>([&](int i) STN_LAMBDA { return bit_cast<Raw<T>>(from[i * stride]); }));
  }
  return widen<R, T>(make_lanes<Lanes>([&](int i) STN_LAMBDA {
    return i < count ? bit_cast<Raw<T>>(from[i * stride]) : Raw<T>(0);
  }));
}

template <class R, class T>
STN_INLINE Vec<R> load_strided(const T* from, i64 stride, i64 count) {
  return __builtin_expect(stride == 1, 1) ? load<R>(from, count)
                                          : load_noncontiguous<R>(from, stride, count);
}

template <class T, class V>
__attribute__((noinline)) void store_noncontiguous(T* to, i64 stride, V x, i64 count) {
  Raw<T> lanes[kWidth<V>];
  store_raw(lanes, narrow<T>(x));
  if (count >= kWidth<V>) {
    STN_UNROLL
    for (int i = 0; i < kWidth<V>; ++i) to[i * stride] = bit_cast<T>(lanes[i]);
    return;
  }
  for (i64 i = 0; i < count; ++i) to[i * stride] = bit_cast<T>(lanes[i]);
}

template <class T, class V>
STN_INLINE void store_strided(T* to, i64 stride, V x, i64 count) {
  if (__builtin_expect(stride == 1, 1)) return store(to, x, count);
  store_noncontiguous(to, stride, x, count);
}

// Copies `total` consecutive elements, converting them from type From to R and then to type To.
template <class R, class To, class From>
STN_INLINE void convert_all(To* to, const From* from, i64 total) {
  for_each_vector<kLanes<R>>(
      total, [&](i64 i, i64 count) STN_LAMBDA { store(to + i, load<R>(from + i, count), count); });
}

// A temporary buffer. Its memory is aligned for vectors, and is not initialized.
template <class T>
class Scratch {
 public:
  explicit Scratch(i64 count = 0) { reserve(count); }

  // Makes room for `count` elements and returns the buffer. If the buffer has to grow, its old
  // contents are lost.
  T* reserve(i64 count) {
    if (count > capacity_) {
      void* memory = nullptr;
      if (count > std::numeric_limits<i64>::max() / i64(sizeof(T)) ||
          posix_memalign(&memory, 64, count * sizeof(T)) != 0) {
        throw std::bad_alloc();
      }
      data_.reset(static_cast<T*>(memory));
      capacity_ = count;
    }
    return data();
  }

  T* data() const { return data_.get(); }

 private:
  struct Free {
    void operator()(T* memory) const { free(memory); }
  };
  std::unique_ptr<T, Free> data_;
  i64 capacity_ = 0;
};

}  // namespace stn
