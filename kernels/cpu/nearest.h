// The sampler's forward pass in nearest mode. It only copies elements, so it treats all dtypes of
// the same size alike.
#pragma once

#include "cpu/kernels.h"

namespace stn {

void sample_nearest(const SampleParams& p, In image, In source, Out output);

}  // namespace stn
