// Integer type names, function qualifiers and scalar arithmetic. These definitions let the code in
// kernels/common compile both for the CPU and with NVRTC, CUDA's run-time compiler, which has no
// standard library. The CPU's vector types overload the same arithmetic functions, so the shared
// math is written once for both devices.
#pragma once

#ifdef __CUDACC__
#define STN_INLINE __device__ __forceinline__
#define STN_UNROLL _Pragma("unroll")
#else
#include <math.h>
#include <string.h>
#define STN_INLINE inline __attribute__((always_inline))
#define STN_UNROLL _Pragma("GCC unroll 16")
#endif

namespace stn {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

template <class To, class From>
STN_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast needs two types of the same size");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// `larger` and `smaller` return `b` if either argument is NaN. Callers choose the order of the
// arguments to discard a NaN or to propagate it.
template <class V>
STN_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}
template <class V>
STN_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

// Returns a V with `value` in every lane (vector element). V may also be a scalar type.
template <class V, class S>
STN_INLINE V splat(S value) {
  return value - V{};
}

template <class I>
STN_INLINE I ceil_div(I a, I b) {
  return (a + b - 1) / b;
}

STN_INLINE float round_down(float x) { return floorf(x); }
STN_INLINE double round_down(double x) { return floor(x); }
STN_INLINE float round_even(float x) { return rintf(x); }
STN_INLINE double round_even(double x) { return rint(x); }
STN_INLINE float magnitude(float x) { return fabsf(x); }
STN_INLINE double magnitude(double x) { return fabs(x); }

// Returns a * b + c. The forward and backward passes both compute coordinates with this function,
// because they must get identical results. If each pass had its own expression, the compiler might
// turn only one of them into a fused multiply-add, which rounds differently.
#ifdef __CUDACC__
STN_INLINE float mul_add(float a, float b, float c) { return fmaf(a, b, c); }
STN_INLINE double mul_add(double a, double b, double c) { return fma(a, b, c); }
#else
STN_INLINE float mul_add(float a, float b, float c) { return a * b + c; }
STN_INLINE double mul_add(double a, double b, double c) { return a * b + c; }
#endif

}  // namespace stn
