// Global memory and the instructions that have no portable spelling. The emulator in tests/cuda
// replaces this one file, with versions that check every address.
#pragma once

#include "common/portable.h"

namespace stn {

// For memory that no thread writes during the launch, so loads may move ahead of stores.
template <class T>
STN_INLINE T read(const T* from) {
  return __ldg(from);
}

template <class T>
STN_INLINE void write(T* to, T value) {
  *to = value;
}

// The same pointer, but the compiler no longer knows its terms. Otherwise it merges them with each
// offset that is added later, in 64 bits, and an address takes five instructions instead of one.
template <class T>
STN_INLINE T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// 1 / x for a whole x. A division has a branch for extreme values, and no load moves across that.
STN_INLINE float reciprocal(float x) {
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(x));
  return fmaf(fmaf(-x, guess, 1), guess, guess);
}
STN_INLINE double reciprocal(double x) { return 1 / x; }

STN_INLINE float half_to_float(u16 half) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

STN_INLINE u16 float_to_half(float x) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
}

#if __CUDA_ARCH__ >= 900
STN_INLINE void atomic_add_four(float* to, float a, float b, float c, float d) {
  atomicAdd(reinterpret_cast<float4*>(to), make_float4(a, b, c, d));
}
#else
STN_INLINE void atomic_add_four(float*, float, float, float, float) { __trap(); }
#endif

}  // namespace stn
