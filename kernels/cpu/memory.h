// Moving vectors to and from tensors. Nothing here touches a byte beyond what it is asked for.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "cpu/elements.h"

namespace stn {

// memcpy for up to 64 bytes, without the call.
STN_INLINE void copy_few(void* to, const void* from, int bytes) {
#if defined(STN_AVX512)
  const __mmask64 mask = _bzhi_u64(~0ULL, bytes);
  _mm512_mask_storeu_epi8(to, mask, _mm512_maskz_loadu_epi8(mask, from));
#else
  const auto both_ends = [&](int size) STN_LAMBDA {
    memcpy(to, from, size);
    memcpy(static_cast<char*>(to) + bytes - size, static_cast<const char*>(from) + bytes - size,
           size);
  };
  if (bytes > 64) __builtin_unreachable();
  if (bytes >= 32)
    both_ends(32);
  else if (bytes >= 16)
    both_ends(16);
  else if (bytes >= 8)
    both_ends(8);
  else if (bytes >= 4)
    both_ends(4);
  else if (bytes >= 2)
    both_ends(2);
  else if (bytes == 1)
    memcpy(to, from, 1);
#endif
}

// The first `count` lanes, and zeros after them. A count past either end means all or none.
template <class V>
STN_INLINE V load_raw(const void* from, i64 count = kWidth<V>) {
  V x;
  if (__builtin_expect(count >= kWidth<V>, 1)) {
    memcpy(&x, from, sizeof x);
    return x;
  }
  const int bytes = int(larger<i64>(count, 0) * sizeof(Lane<V>));
#if defined(STN_AVX512)
  const u64 mask = _bzhi_u64(~0ULL, bytes);
  if constexpr (sizeof x == 64) return V(_mm512_maskz_loadu_epi8(mask, from));
  if constexpr (sizeof x == 32) return V(_mm256_maskz_loadu_epi8(__mmask32(mask), from));
  if constexpr (sizeof x == 16) return V(_mm_maskz_loadu_epi8(__mmask16(mask), from));
#elif defined(STN_AVX2)
  if constexpr (sizeof x == 32 && sizeof(Lane<V>) >= 4) {
    const Vec<i32> mask = lane_numbers<Vec<i32>>() < bytes / 4;
    return V(_mm256_maskload_ps(static_cast<const float*>(from), __m256i(mask)));
  }
#endif
  alignas(64) char staged[sizeof x < 64 ? 64 : sizeof x] = {};
  if constexpr (sizeof x <= 64)
    copy_few(staged, from, bytes);
  else
    memcpy(staged, from, bytes);
  memcpy(&x, staged, sizeof x);
  return x;
}

template <class V>
STN_INLINE void store_raw(void* to, V x, i64 count = kWidth<V>) {
  if (__builtin_expect(count >= kWidth<V>, 1)) {
    memcpy(to, &x, sizeof x);
    return;
  }
  const int bytes = int(larger<i64>(count, 0) * sizeof(Lane<V>));
#if defined(STN_AVX512)
  const u64 mask = _bzhi_u64(~0ULL, bytes);
  if constexpr (sizeof x == 64) return _mm512_mask_storeu_epi8(to, mask, __m512i(x));
  if constexpr (sizeof x == 32) return _mm256_mask_storeu_epi8(to, __mmask32(mask), __m256i(x));
  if constexpr (sizeof x == 16) return _mm_mask_storeu_epi8(to, __mmask16(mask), __m128i(x));
#endif
  alignas(64) char staged[sizeof x < 64 ? 64 : sizeof x];
  memcpy(staged, &x, sizeof x);
  if constexpr (sizeof x <= 64)
    copy_few(to, staged, bytes);
  else
    memcpy(to, staged, bytes);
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
__attribute__((noinline)) Vec<R> load_spread(const T* from, i64 stride, i64 count) {
  using V = Vec<R>;
  if (stride == 0) return lane_numbers<V>() < R(count) ? splat<V>(read<R>(from)) : V{};
  return widen<R, T>(make_lanes<Vec<Raw<T>, kLanes<R>>>([&](int i) STN_LAMBDA {
    return i < count ? bit_cast<Raw<T>>(from[i * stride]) : Raw<T>(0);
  }));
}

template <class R, class T>
STN_INLINE Vec<R> load_strided(const T* from, i64 stride, i64 count) {
  return stride == 1 ? load<R>(from, count) : load_spread<R>(from, stride, count);
}

template <class T, class V>
STN_INLINE void store_strided(T* to, i64 stride, V x, i64 count) {
  if (stride == 1) return store(to, x, count);
  Raw<T> lanes[kWidth<V>];
  store_raw(lanes, narrow<T>(x));
  for (i64 i = 0; i < smaller<i64>(count, kWidth<V>); ++i) to[i * stride] = bit_cast<T>(lanes[i]);
}

// Converts `total` consecutive elements, by way of R.
template <class R, class To, class From>
STN_INLINE void convert_all(To* to, const From* from, i64 total) {
  for_each_vector<kLanes<R>>(
      total, [&](i64 i, i64 count) STN_LAMBDA { store(to + i, load<R>(from + i, count), count); });
}

// Working memory, aligned for vectors and not initialised.
template <class T>
class Scratch {
 public:
  explicit Scratch(i64 count = 0) { reserve(count); }

  // Drops the contents if it has to grow.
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
