// The sampler's forward pass for contiguous float32 feature maps, which have many channels and few
// pixels, in linear and nearest mode.
//
// All channels of a batch item read the same pixels with the same weights, so these are computed
// once and kept in a table. The channels are then processed one vector at a time. Their planes are
// transposed into a buffer, where one load fetches a pixel of all those channels. The results are
// transposed back in registers, and are bitwise equal to the general sampler's.
#pragma once

#include "cpu/kernels.h"

namespace stn {

// Samples the maps and returns true, or returns false if this fast path does not apply.
bool sample_feature_maps(const SampleParams& p, In image, In source, Out output);

}  // namespace stn
