// How a thread finds its work, and how the threads of a block combine their results.
//
// These terms are used throughout this folder:
//
//   lane     one thread of a warp
//   item     one element of the batch
//   plane    one channel of one image or volume (for pooling, see PoolParams)
//   point    one output location of the sampler, with all its channels
//   source   the grid or matrix that gives each point its coordinates in the input image
//   tap      an input element that an interpolation or a filter reads, or that element's weight
//   slope    the derivative of a weight or a value with respect to a coordinate
//   tile     the rectangle of points that one block processes (tiles.h)
//   stencil  the taps and weights of one point (stencil.h)
//   bundle   a group of elements that one thread processes in the same way (bundle.h)
//   variant  one .cu file, compiled with particular types and options
//
// Python defines a variant by putting these declarations before the .cu file (see Variant in
// stn/backends/_cuda/_launch.py):
//
//   I, R, D, K  the index type, the type of the computation, the number of spatial axes, and the
//               number of taps per axis
//   options     values with names such as kVector. Each is an int, or a function that returns an
//               int for a given axis. Each file lists the options that it introduces.
//
// On a GPU, an option is a compile-time constant, so the compiler removes the branches and unrolls
// the loops that depend on it. The tests also run the kernels on the CPU, in an emulator
// (tests/cuda). There, an option is a variable, so it must never be used as an array size or a
// template argument.
#pragma once

#include "common/params.h"
#include "cuda/device.h"

namespace stn {

constexpr int kWarp = 32;
// The maximum number of threads per block. A block's size is always a power of two and a multiple
// of the warp size. Most kernels declare __launch_bounds__(kThreads, 1), which means that only one
// block has to fit on a multiprocessor. The compiler can then give each thread enough registers to
// run several loads at once.
constexpr int kThreads = 256;
constexpr u32 kAllLanes = 0xffffffff;

// Returns this block's index in the launch. The launch grid has a second dimension only if the
// blocks don't fit in the first. A 2D launch grid may have more blocks than the work needs, so
// callers must check that the index is in range.
STN_INLINE I block_number() { return I(blockIdx.y) * I(gridDim.x) + I(blockIdx.x); }

// A divisor `value`, with two precomputed constants. These constants allow a 31-bit number to be
// divided by `value` with only a multiplication, an addition and a shift.
struct Divisor {
  i64 value;
  u32 magic;
  u32 shift;
};

// Returns n % divisor, and replaces n with n / divisor.
STN_INLINE I take_digit(I& n, const Divisor& divisor) {
  const I whole = n;
  n = sizeof(I) == 4 ? I((__umulhi(u32(n), divisor.magic) + u32(n)) >> divisor.shift)
                     : I(u64(n) / u64(divisor.value));
  return whole - n * I(divisor.value);
}

// Returns the `value` of thread number (threadIdx.x ^ distance). Every thread of the block must
// call this function.
template <class T>
STN_INLINE T exchange(T value, int distance) {
  if (distance < kWarp) return __shfl_xor_sync(kAllLanes, value, distance);
  __shared__ T posted[kThreads];
  __syncthreads();
  posted[threadIdx.x] = value;
  __syncthreads();
  return posted[threadIdx.x ^ distance];
}

// Returns the sum of `value` over a group of `count` threads. `apart` is the distance between the
// indices of consecutive threads in the group. The values are always added in the same order.
template <class T>
STN_INLINE T sum_across(T value, int count, int apart = 1) {
  STN_UNROLL
  for (int distance = apart; distance < apart * count; distance *= 2) {
    value += exchange(value, distance);
  }
  return value;
}

}  // namespace stn
