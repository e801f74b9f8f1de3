// Linear sampling of a picture whose two to four channels lie side by side, in bytes or floats.
//
// Lanes hold points, as so few channels would leave most of a vector idle. A row's two taps are one
// run of memory, so a load or two fetch them for all channels, and no part of the image is copied.
#pragma once

#include "cpu/stencil.h"

namespace stn {

// Whether is_interleaved can hold for this sampler and dtype.
template <class S, class T>
constexpr bool kMayInterleave = kLanes<float> >= 4 && std::is_same_v<S, Bilinear> &&
                                (std::is_same_v<T, u8> || std::is_same_v<T, float>);

template <class T>
void sample_interleaved(const SampleParams& p, const Tile<float, 2>& tile,
                        const Stencils<Bilinear>& stencils, const T* image, T* out);

// Adds the gradient of each run's coordinates to `sum`.
void differentiate_interleaved(const SampleParams& p, const Tile<float, 2>& tile,
                               const Stencils<Bilinear>& stencils, const float* image,
                               const float* grads, Floats (*sum)[3]);

}  // namespace stn
