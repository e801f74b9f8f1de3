// The gradient of an affine matrix, for the most common use of `warp` in training: 2D float32
// images with up to four channels, in linear mode with zero padding.
//
// The general sampler stores the weights, their derivatives and the gradient of every point's
// coordinates. With so few channels, that takes longer than reading the pixels. This path stores
// only where each point lies, reads the image without copying it, and sums the gradient in
// registers.
#pragma once

#include "cpu/kernels.h"

namespace stn {

// Computes theta's gradient and returns true. Returns false if the general sampler must compute it
// instead: if this path does not apply, or if it meets a NaN or an infinity.
bool affine_gradient(const SampleParams& p, In grad, In image, In theta, Out theta_grad);

}  // namespace stn
