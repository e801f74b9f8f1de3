// Two fast paths of the sampler's forward pass, for an affine matrix: nearest mode for gray and
// RGB images, and linear mode for gray uint8 images.
//
// In these cases, reading a pixel takes so little time that the general sampler spends as much on
// its separate stages. Here, one loop reads the pixels of an output row, which occupies the
// processor's load units, and computes the next row's coordinates, which occupies its arithmetic
// units. The results are bitwise equal to the general sampler's.
#pragma once

#include "cpu/kernels.h"

namespace stn {

// Samples the images and returns true. Returns false if neither fast path applies, and the general
// sampler must then write the whole output.
bool sample_affine_images(const SampleParams& p, In image, In source, Out output);

}  // namespace stn
