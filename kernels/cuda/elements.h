// Loads and stores elements of any dtype, one at a time or as vectors of up to 16 bytes per access.
#pragma once

#include "cuda/threads.h"

namespace stn {

using In = const char*;
using Out = char*;

constexpr int kMostValues = 8;

template <class T>
struct Values {
  T at[kMostValues];
};

template <class T>
constexpr bool kIsInteger = T(0.5) == T(0);

STN_INLINE int size_of(int dtype) {
  if (dtype == kFloat64 || dtype == kInt64) return 8;
  if (dtype == kFloat32 || dtype == kInt32) return 4;
  return dtype == kUInt8 || dtype == kInt8 ? 1 : 2;
}

template <class Pointer>
STN_INLINE Pointer advance(Pointer tensor, int dtype, i64 elements) {
  return tensor + elements * size_of(dtype);
}

// The data of one memory access: 1, 2, 4, 8 or 16 bytes. The address must be a multiple of that
// size.
struct Chunk {
  u32 word[4];
};

STN_INLINE Chunk read_chunk(In from, int bytes) {
  if (bytes == 1) return {{read(reinterpret_cast<const u8*>(from))}};
  if (bytes == 2) return {{read(reinterpret_cast<const u16*>(from))}};
  if (bytes == 4) return {{read(reinterpret_cast<const u32*>(from))}};
  if (bytes == 8) {
    const uint2 two = read(reinterpret_cast<const uint2*>(from));
    return {{two.x, two.y}};
  }
  const uint4 four = read(reinterpret_cast<const uint4*>(from));
  return {{four.x, four.y, four.z, four.w}};
}

STN_INLINE void write_chunk(Out to, int bytes, const Chunk& chunk) {
  const u32* word = chunk.word;
  if (bytes == 1) return write(reinterpret_cast<u8*>(to), u8(word[0]));
  if (bytes == 2) return write(reinterpret_cast<u16*>(to), u16(word[0]));
  if (bytes == 4) return write(reinterpret_cast<u32*>(to), word[0]);
  if (bytes == 8) return write(reinterpret_cast<uint2*>(to), uint2{word[0], word[1]});
  write(reinterpret_cast<uint4*>(to), uint4{word[0], word[1], word[2], word[3]});
}

// Returns element i of `chunk`, converted to T. The elements in `chunk` have the type `dtype`.
template <class T>
STN_INLINE T decode(const Chunk& chunk, int dtype, int i) {
  const int byte = i * size_of(dtype);
  const u32 low = chunk.word[byte / 4] >> (byte % 4 * 8);
  if (dtype == kFloat32) return T(bit_cast<float>(low));
  if (dtype == kFloat16) return T(half_to_float(u16(low)));
  if (dtype == kBFloat16) return T(bit_cast<float>(low << 16));
  if (dtype == kUInt8) return T(u8(low));
  if (dtype == kInt8) return T(i8(low));
  if (dtype == kInt16) return T(i16(low));
  if (dtype == kInt32) return T(i32(low));
  const u64 bits = u64(chunk.word[byte / 4 + 1]) << 32 | low;
  return dtype == kFloat64 ? T(bit_cast<double>(bits)) : T(i64(bits));
}

// Converts x to `dtype`, rounding to nearest with ties to even, and returns the result's bits. If x
// is a float and `dtype` is an integer type, `dtype` must be uint8, and x is clamped to [0, 255].
template <class T>
STN_INLINE u64 encode(T x, int dtype) {
  if constexpr (kIsInteger<T>) {
    return u64(x) & (~u64(0) >> (64 - 8 * size_of(dtype)));
  } else {
    if (dtype == kFloat64) return bit_cast<u64>(double(x));
    if (dtype == kFloat16) return float_to_half(float(x));
    if (dtype == kUInt8) return u32(round_even(smaller(larger(x, T(0)), T(255))));
    const u32 bits = bit_cast<u32>(float(x));
    if (dtype == kFloat32) return bits;
    return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
  }
}

// Loads `count` consecutive elements. `count` must be a power of two, and the first element's
// address must be aligned for a vector load of `count` elements.
template <class T>
STN_INLINE Values<T> load(In tensor, int dtype, i64 at, int count) {
  const int per_access = smaller(count, 16 / size_of(dtype));
  Values<T> values;
  STN_UNROLL
  for (int first = 0; first < count; first += per_access) {
    const Chunk chunk = read_chunk(advance(tensor, dtype, at + first), per_access * size_of(dtype));
    STN_UNROLL
    for (int i = 0; i < per_access; ++i) values.at[first + i] = decode<T>(chunk, dtype, i);
  }
  return values;
}

template <class T>
STN_INLINE void store(Out tensor, int dtype, i64 at, int count, const T* values) {
  const int size = size_of(dtype), per_access = smaller(count, 16 / size);
  STN_UNROLL
  for (int first = 0; first < count; first += per_access) {
    Chunk chunk = {};
    STN_UNROLL
    for (int i = 0; i < per_access; ++i) {
      const u64 bits = encode(values[first + i], dtype);
      chunk.word[i * size / 4] |= u32(bits) << (i * size % 4 * 8);
      if (size == 8) chunk.word[2 * i + 1] = u32(bits >> 32);
    }
    write_chunk(advance(tensor, dtype, at + first), per_access * size, chunk);
  }
}

template <class T>
STN_INLINE T load_one(In tensor, int dtype, i64 at) {
  return decode<T>(read_chunk(advance(tensor, dtype, at), size_of(dtype)), dtype, 0);
}

template <class T>
STN_INLINE void store_one(Out tensor, int dtype, i64 at, T value) {
  store(tensor, dtype, at, 1, &value);
}

}  // namespace stn
