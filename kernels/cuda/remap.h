// What pad, flip and the gradient of pad share.
//
//   kRank, kPadding  as in RemapParams
//   kWhole(a)        whether axis a is neither padded nor cropped
#pragma once

#include "common/index_map.h"
#include "cuda/elements.h"

namespace stn {

struct RemapLayout {
  i64 threads;
  Divisor size[kMaxRank];  // the digits of a thread's number
};

STN_INLINE I thread_number() { return block_number() * kThreads + threadIdx.x; }

}  // namespace stn
