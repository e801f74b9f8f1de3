// The sampler's forward pass for contiguous float32 feature maps, which have many channels and few
// pixels, in linear and nearest mode.
//
// All channels of a batch item read the same pixels with the same weights, so these are computed
// once and kept in a table. The channels are then processed one vector at a time. Their planes are
// transposed into a buffer, where one load fetches a pixel of all those channels. The results are
// transposed back in registers, and are bitwise equal to the general sampler's.
#pragma once

#include "cpu/kernels.h"
#include "cpu/stencil.h"

namespace stn {

inline i64 output_points(const SampleParams& p) {
  return p.source.size[0] * p.source.size[1] * p.source.size[2];
}

// Returns whether the image's planes can be transposed into a buffer, a vector of channels at a
// time.
inline bool can_transpose_maps(const SampleParams& p) {
  // The largest number of pixels or output points. The buffers for larger maps exceed the L2 cache.
  constexpr i64 kMaxPixels = 10000;
  for (i64 a = 0, stride = 1; a < p.source.ndim; stride *= p.image_size[a++])
    if (p.image_stride[a] != stride) return false;
  return p.dtype == kFloat32 && !p.source.use_double && p.channels >= kLanes<float> &&
         larger(image_pixels(p), output_points(p)) <= kMaxPixels;
}

// Returns the first channel of part i, when the channels are divided into `parts` parts that each
// fill at least one vector. For i == parts, it returns the number of channels.
inline i64 first_channel(const SampleParams& p, i64 parts, i64 i) {
  return i == parts ? p.channels : part_start(p.channels / kLanes<float>, parts, i) * kLanes<float>;
}

// Samples the maps and returns true, or returns false if this fast path does not apply.
bool sample_feature_maps(const SampleParams& p, In image, In source, Out output);

}  // namespace stn
