// The CPU kernels. Each takes its parameters, the tensors that it reads and then those it writes.
#pragma once

#include "common/params.h"

namespace stn {

using In = const void*;
using Out = void*;

void sample(const SampleParams& p, In image, In source, Out output);
void sample_image_grad(const SampleParams& p, In grad, In source, Out image_grad);
void sample_source_grad(const SampleParams& p, In grad, In image, In source, Out source_grad);
// Both of those, for a contiguous image and a grid that have the same batch.
void sample_grads(const SampleParams& p, In grad, In image, In grid, Out image_grad, Out grid_grad);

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
// Both are symmetric in a and b, so b's gradient is the same call with the two exchanged.
void lncc_grad(const LnccParams& p, In grad, In a, In b, Out a_grad);
void joint_histogram(const HistogramParams& p, In a, In b, In weights, Out table);
void joint_histogram_grad(const HistogramParams& p, In grad, In a, In b, In weights, Out a_grad);

}  // namespace stn
