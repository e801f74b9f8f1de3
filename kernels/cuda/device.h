// Functions that access global memory or use special GPU instructions. To run the kernels without a
// GPU, the emulator in tests/cuda replaces only this file. The emulator's versions of these
// functions check every address.
#pragma once

#include "common/portable.h"

namespace stn {

// Loads from memory that no thread writes during the launch. The compiler may therefore move the
// load ahead of stores.
template <class T>
STN_INLINE T read(const T* from) {
  return __ldg(from);
}

template <class T>
STN_INLINE void write(T* to, T value) {
  *to = value;
}

// Returns `pointer` unchanged, but hides from the compiler how the pointer was computed. Otherwise,
// the compiler would redo that computation in 64-bit arithmetic whenever an offset is added to the
// pointer. Each address would then take five instructions instead of one.
template <class T>
STN_INLINE T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Returns 1 / x, where x is a whole number. This function avoids the division operator, which
// compiles to code with a branch for extreme values. Such a branch slows the kernel down, because
// the compiler can't move memory loads across it.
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
