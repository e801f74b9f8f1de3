// The CPU kernels. Each takes its parameter struct, then the tensors that it reads, and then the
// tensors that it writes.
//
// These terms are used throughout this folder:
//
//   lane     one element of a SIMD vector
//   item     one element of the batch
//   plane    one channel of one image or volume
//   point    one output location of the sampler, with all its channels
//   source   the grid or matrix that gives each point its coordinates in the input image
//   tap      an input element that an interpolation or a filter reads, or that element's weight
//   slope    the derivative of a weight or a value with respect to a coordinate
//   run      consecutive points that fit in one vector, with one point in each lane
//   tile     a group of runs that the sampler processes together (tiles.h)
//   stencil  the taps and weights of one run (stencil.h)
//
// In templates, T is the tensor's element type, R is the scalar type of the computation, V is a
// vector of R, L is its number of lanes, D is the number of spatial axes, and K is the number of
// taps per axis.
#pragma once

#include "common/params.h"

namespace stn {

using In = const void*;
using Out = void*;

void sample(const SampleParams& p, In image, In source, Out output);
void sample_image_grad(const SampleParams& p, In grad, In source, Out image_grad);
void sample_source_grad(const SampleParams& p, In grad, In image, In source, Out source_grad);
// Computes the gradients of both the image and the grid. The image must be contiguous, and must
// have the same batch size as the grid.
void sample_grads(const SampleParams& p, In grad, In image, In grid, Out image_grad, Out grid_grad);

// The sampler and its gradients with an int64 index: output item n reads image index[n].
void sample_regions(const SampleParams& p, In image, In source, In index, Out output);
void sample_regions_image_grad(const SampleParams& p, In grad, In source, In index, Out image_grad);
void sample_regions_source_grad(const SampleParams& p, In grad, In image, In source, In index,
                                Out source_grad);

void affine_grid(const SourceParams& p, In theta, Out grid);
void affine_grid_grad(const SourceParams& p, In grad, Out theta_grad);

void max_pool(const PoolParams& p, In input, Out output, Out indices);
void max_pool_grad(const PoolParams& p, In grad, In indices, Out input_grad);
void avg_pool(const PoolParams& p, In input, Out output);
void avg_pool_grad(const PoolParams& p, In grad, Out input_grad);

void remap(const RemapParams& p, In input, Out output);
void fold(const RemapParams& p, In grad, Out input_grad);

void formula(const FormulaParams& p, In a, In b, Out result);
void formula_grad(const FormulaParams& p, In grad, In a, In b, Out a_grad, Out b_grad);

void mipmap(const MipParams& p, In image, Out result);
void mipmap_grad(const MipParams& p, In grad, Out image_grad);
void footprint(const MipParams& p, In grid, Out footprints);
void footprint_grad(const MipParams& p, In grad, In grid, Out grid_grad);
void mip_blend(const MipParams& p, In plain, In mipmap, In grid, In footprints, Out output);
void mip_blend_grads(const MipParams& p, In grad, In plain, In mipmap, In grid, In footprints,
                     Out plain_grad, Out grid_grad, Out footprint_grad);
void mip_scatter(const MipParams& p, In grad, In grid, In footprints, Out mipmap_grad);

void blur(const BlurParams& p, In input, Out output);
void lncc(const LnccParams& p, In a, In b, Out correlation);
// LNCC and the joint histogram are symmetric in a and b. To get the gradient of b, call lncc_grad
// or joint_histogram_grad with a and b exchanged. For the histogram, also transpose `grad`.
void lncc_grad(const LnccParams& p, In grad, In a, In b, Out a_grad);
void joint_histogram(const HistogramParams& p, In a, In b, In weights, Out table);
void joint_histogram_grad(const HistogramParams& p, In grad, In a, In b, In weights, Out a_grad);

// The four operators of deformable registration, which FieldParams describes.
void displace(const FieldParams& p, In image, In field, In matrix, Out warped);
void force(const FieldParams& p, In score_grad, In warped, In target, In weights, Out result);
void advect(const FieldParams& p, In field, In force, In softness, Out result);
void least_jacobian(const FieldParams& p, In field, Out result);
// Encodes the direction of the image's gradient, as stn/backends/reference/fields.py describes.
// `gain` scales the central difference along each axis. The result has 2 channels in 2D, 5 in 3D.
void edge_directions(const FieldParams& p, In image, In weights, Out result);

}  // namespace stn
