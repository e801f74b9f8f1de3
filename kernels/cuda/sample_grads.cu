// Computes the gradients of both the grid and the image in one kernel. It reads the grid and the
// output's gradient only once, and finds each point's input pixels only once.
#include "cuda/scatter.h"
#include "cuda/source_grad.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads, resident_blocks(1))
    stn_sample_grads(const __grid_constant__ SampleParams p, const __grid_constant__ Tiling t,
                     i64 bits, const i64* index, In grad, In image, In grid, Out grid_grad,
                     const u32* peaks, Out sums) {
  if (block_number() >= t.blocks) return;
  differentiate(p, t, index, grad, image, grid, grid_grad, Scatter(p, bits, peaks, sums));
}

}  // namespace stn
