// Code shared by the kernels for `pad`, `flip` and the gradient of `pad`. The compile-time options:
//
//   kRank, kPadding  as in RemapParams
//   kWhole(a)        whether axis a is neither padded nor cropped
#pragma once

#include "common/index_map.h"
#include "cuda/elements.h"

namespace stn {

struct RemapLayout {
  i64 threads;
  Divisor size[kMaxRank];  // divisors that convert a thread's flat index to one index per axis
};

STN_INLINE I thread_number() { return block_number() * kThreads + threadIdx.x; }

}  // namespace stn
