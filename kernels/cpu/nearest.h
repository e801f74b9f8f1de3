// The sampler's forward pass in nearest mode. It only copies, so it knows a dtype by its width.
#pragma once

#include "cpu/kernels.h"

namespace stn {

void sample_nearest(const SampleParams& p, In image, In source, Out output);

}  // namespace stn
