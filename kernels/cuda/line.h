// One pass of a separable filter over dense (planes, z, y, x). A thread makes a run of outputs
// along the pass's axis, so that each value that it reads serves all of them. Neighboring threads
// lie along x.
//
//   kAxis    0 for x
//   kVector  the length of a run
#pragma once

#include "cuda/elements.h"

namespace stn {

struct LineLayout {
  i64 threads;
  Divisor digits[3];  // of a thread's number: the sizes, but runs along the axis
};

struct Line {
  I at[3];      // of the run's first output
  I first;      // the same, along the axis
  I size;       // along the axis
  I start;      // the element at which the whole line starts
  I step;       // between its elements
  bool exists;  // the last block has threads to spare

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
