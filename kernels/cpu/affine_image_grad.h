// The image's gradient, for the most common use of `warp` in training: an affine matrix and gray or
// RGB images in float32, in linear mode with constant padding.
//
// The general code visits the output's points, and adds to the 2x2 pixels around each one. Those
// additions overlap partly, which stalls the processor. And if the image's width is a large power
// of two, its rows compete for the same few places in the cache.
//
// This path visits blocks of the image instead, and finds the points that fall into each block.
// Every square of 2x2 pixels gets four floats of its own, called a cell, so a point needs only one
// aligned addition. A pixel's gradient is then the sum of its entries in the four cells around it.
// Each pixel is written once, so the result does not depend on the number of threads.
#pragma once

#include "cpu/kernels.h"

namespace stn {

// Computes the image's gradient and returns true. Returns false if the general code must compute it
// instead: if this path does not apply, or if it meets a NaN or an infinity.
bool affine_image_grad(const SampleParams& p, In grad, In theta, Out image_grad);

}  // namespace stn
