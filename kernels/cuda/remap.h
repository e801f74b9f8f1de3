// Code that pad, flip and the gradient of pad share.
//
//   kRank, kPadding  as in RemapParams
//   kWhole(a)        whether axis a is neither padded nor cropped
#pragma once

#include "common/index_map.h"
#include "cuda/elements.h"

namespace stn {

struct RemapLayout {
  i64 threads;
  Divisor size[kMaxRank];  // the sizes that split a thread's number into one index per axis
};

STN_INLINE I thread_number() { return block_number() * kThreads + threadIdx.x; }

}  // namespace stn
