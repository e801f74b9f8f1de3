// The indexing for one pass of a separable filter over a dense (planes, z, y, x) tensor. Each
// thread computes several consecutive outputs along the filtered axis, so that it can reuse each
// input value for several outputs. Consecutive threads work on neighboring positions along x.
//
//   kAxis    the filtered axis, where 0 is x
//   kVector  the number of outputs per thread
#pragma once

#include "cuda/elements.h"

namespace stn {

struct LineLayout {
  i64 threads;
  // The number of threads along x, y and z. Repeated division with remainder by these numbers
  // converts a thread's flat index to its (x, y, z) index. Along the filtered axis, there is one
  // thread per kVector outputs.
  Divisor digits[3];
};

// The line of elements along the filtered axis in which this thread computes its outputs.
struct Line {
  I at[3];      // the (x, y, z) index of the thread's first output
  I first;      // the index of that output along the filtered axis
  I size;       // the length of the line
  I start;      // the offset of the line's first element
  I step;       // the stride between the line's elements
  bool exists;  // false for the spare threads of the last block

  STN_INLINE Line(const LineLayout& layout, const i64* sizes) {
    I rest = block_number() * kThreads + I(threadIdx.x), stride = 1;
    exists = rest < I(layout.threads);
    if (!exists) return;
    start = 0;
    STN_UNROLL
    for (int a = 0; a < 3; ++a) {
      at[a] = take_digit(rest, layout.digits[a]);
      if (a == kAxis) {
        first = at[a] *= kVector;
        size = I(sizes[a]);
        step = stride;
      } else {
        start += at[a] * stride;
      }
      stride *= I(sizes[a]);
    }
    start += rest * stride;
  }

  STN_INLINE I element(I i) const { return start + i * step; }
};

}  // namespace stn
