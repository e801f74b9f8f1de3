// The gradients of a grid and of its image in one pass, which reads the grid and the output's
// gradient once, and finds each point's taps once.
#include "cuda/scatter.h"
#include "cuda/source_grad.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads, resident_blocks(1))
    stn_sample_grads(const __grid_constant__ SampleParams p, const __grid_constant__ Tiling t,
                     i64 bits, In grad, In image, In grid, Out grid_grad, const u32* peaks,
                     Out sums) {
  if (block_number() >= t.blocks) return;
  differentiate(p, t, grad, image, grid, grid_grad, Scatter(p, bits, peaks, sums));
}

}  // namespace stn
