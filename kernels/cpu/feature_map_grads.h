// The sampler's gradients for contiguous float32 feature maps, which have many channels.
//
// As in the forward pass (feature_maps.h), the taps of a batch item are kept in a table, and the
// channels are processed one vector at a time. The planes are transposed into buffers with one
// vector per pixel or point, so one instruction reads or updates a tap in all those channels.
//
// Both functions return false if the general sampler must compute the gradient instead. That is the
// case if this path does not apply, or if a result is not finite, because this path does not skip
// the taps of weight 0.
#pragma once

#include "cpu/kernels.h"

namespace stn {

// The gradient of a grid or matrix can use this path only with at least this many channels, and can
// use the window (image_window.h) only with fewer.
constexpr i64 kManyChannels = 12;

bool feature_map_image_grad(const SampleParams& p, In grad, In source, Out image_grad);
bool feature_map_source_grad(const SampleParams& p, In grad, In image, In source, Out source_grad);

}  // namespace stn
