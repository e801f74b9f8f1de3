// CUDA's built-in types and functions, for a host compiler. This file includes no headers, which
// keeps the many compilations fast. runtime.cpp implements the functions that it declares.
#pragma once

#define __CUDACC__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static  // blocks run one after another

extern "C" {
struct Dim {
  unsigned x, y;
};
extern Dim threadIdx, blockIdx, blockDim, gridDim;

// Returns once every thread of the block has called it.
void emulator_barrier();
// Waits until every thread of the warp has called it, and returns the value passed by thread
// `lane`.
unsigned long long emulator_shuffle(unsigned mask, unsigned long long value, int lane);
// Returns whether an access is aligned and inside a tensor. If it is not, the launch fails.
bool emulator_allows(const void* address, unsigned long bytes, bool writes);
// Lets other threads run first, as can happen on a GPU before any atomic operation.
void emulator_yield();
// The number of atomic operations so far.
extern unsigned long long emulator_atomics;
}

#ifndef EMULATOR_RUNTIME

#define memcpy __builtin_memcpy
#define floorf __builtin_floorf
#define floor __builtin_floor
inline double sin(double x) { return __builtin_sin(x); }
inline double cos(double x) { return __builtin_cos(x); }
inline double exp(double x) { return __builtin_exp(x); }
inline double log(double x) { return __builtin_log(x); }
inline double log2(double x) { return __builtin_log2(x); }
inline double sqrt(double x) { return __builtin_sqrt(x); }
inline float sinpif(float x) { return float(sin(3.141592653589793 * x)); }
inline float cospif(float x) { return float(cos(3.141592653589793 * x)); }
#define rintf __builtin_rintf
#define rint __builtin_rint
#define fabsf __builtin_fabsf
#define fabs __builtin_fabs
#define fmaf __builtin_fmaf
#define fma __builtin_fma

struct uint2 {
  unsigned x, y;
};
struct uint4 {
  unsigned x, y, z, w;
};

inline void __syncthreads() { emulator_barrier(); }

inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = emulator_shuffle(mask, bits, lane);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

template <class T>
bool atomic_may_go(T* to) {
  emulator_yield();
  return emulator_allows(to, sizeof(T), true);
}

template <class T>
void atomicAdd(T* to, T value) {
  if (atomic_may_go(to)) *to += value;
}

inline void atomicOr(unsigned long long* to, unsigned long long value) {
  if (atomic_may_go(to)) *to |= value;
}

inline void atomicMax(unsigned* to, unsigned value) {
  if (atomic_may_go(to) && value > *to) *to = value;
}

// Calls a kernel with CUDA's kernelParams: an array of pointers to its arguments.
template <class Kernel, class Next, class... Rest, class... Done>
void call_kernel(Kernel kernel, void** arguments, void (*)(Next, Rest...), Done&... done) {
  Next& next = *static_cast<Next*>(*arguments);
  if constexpr (sizeof...(Rest) == 0) {
    kernel(done..., next);
  } else {
    call_kernel(kernel, arguments + 1, static_cast<void (*)(Rest...)>(nullptr), done..., next);
  }
}

// Returns the sizes of a kernel's parameters, followed by 0, to compare with what Python passes.
template <class... Parameters>
const unsigned long* sizes_of(void (*)(Parameters...)) {
  static const unsigned long sizes[] = {sizeof(Parameters)..., 0};
  return sizes;
}

#endif
