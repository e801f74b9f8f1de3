// The emulator's replacement for kernels/cuda/device.h.
#pragma once

#include "common/portable.h"

namespace stn {

template <class T>
T read(const T* from) {
  T value = {};
  if (emulator_allows(from, sizeof value, false)) memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(T* to, T value) {
  if (emulator_allows(to, sizeof value, true)) memcpy(to, &value, sizeof value);
}

template <class T>
T* opaque(T* pointer) {
  return pointer;
}

template <class T>
T reciprocal(T x) {
  return 1 / x;
}

inline float half_to_float(u16 half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  float x = (exponent ? (1024 + fraction) * float(1 << (exponent - 1)) : fraction) * 0x1p-24f;
  if (exponent == 31) x = fraction ? __builtin_nanf("") : __builtin_inff();
  return half >> 15 ? -x : x;
}

inline u16 float_to_half(float x) {
  if (x != x) return 0x7fff;
  // Count in units of the float16 spacing at x, so that rounding up can carry into the exponent.
  const float size = smaller(magnitude(x), 65536.0f);
  const int exponent = larger(int(bit_cast<u32>(size) >> 23) - 113, 0);
  const int steps = int(round_even(size * 0x1p24f / float(1 << exponent)));
  return u16((bit_cast<u32>(x) >> 31 << 15) | ((exponent << 10) + steps));
}

inline void atomic_add_four(float* to, float a, float b, float c, float d) {
  if (!emulator_allows(to, 16, true)) return;
  const float terms[] = {a, b, c, d};
  for (int i = 0; i < 4; ++i) atomicAdd(to + i, terms[i]);
}

}  // namespace stn
