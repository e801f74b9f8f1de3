// Linear sampling of a uint8 or float32 image with two to four interleaved channels
// (channels_last).
//
// Each SIMD lane holds one output point. If each lane held one channel instead, most lanes would be
// unused.
//
// Two horizontally adjacent pixels are contiguous in memory, so one or two loads fetch all their
// channels, and the image does not need to be copied.
#pragma once

#include "cpu/stencil.h"

namespace stn {

// True if is_interleaved() can return true for sampler S and element type T.
template <class S, class T>
constexpr bool kMayInterleave = kLanes<float> >= 4 && std::is_same_v<S, Bilinear> &&
                                (std::is_same_v<T, u8> || std::is_same_v<T, float>);

template <class T>
void sample_interleaved(const SampleParams& p, const Tile<float, 2>& tile,
                        const Stencils<Bilinear>& stencils, const T* image, T* out);

// Computes the gradient with respect to the sampling coordinates. The gradient for the r-th vector
// of output points is added to sum[r].
void differentiate_interleaved(const SampleParams& p, const Tile<float, 2>& tile,
                               const Stencils<Bilinear>& stencils, const float* image,
                               const float* grads, Floats (*sum)[3]);

}  // namespace stn
