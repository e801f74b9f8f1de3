// Runs a function of common/mipmap.h, with one thread per output point.
//
//   kStage  a compile-time `Stage` value that selects the function. The kernel ignores the tensor
//           arguments that the selected function doesn't need.
#include "cuda/threads.h"

#include "common/mipmap.h"

namespace stn {

enum Stage { kFootprints, kFootprintGrad, kBlend, kBlendGrads, kScatter };

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_mipmap_points(const __grid_constant__ MipParams p, Divisor points, const R* grad,
                      const R* plain, const R* mipmap, const R* grid, const R* footprints,
                      R* result, R* grid_grad, R* footprint_grad) {
  I n = block_number() * I(blockDim.x) + I(threadIdx.x);
  const I point = take_digit(n, points);
  if (n >= p.batch) return;
  if (kStage == kFootprints) footprint_at<R, D>(p, n, point, grid, result);
  if (kStage == kFootprintGrad) footprint_grad_at<R, D>(p, n, point, grad, grid, result);
  if (kStage == kBlend) blend_at<R, D>(p, n, point, plain, mipmap, grid, footprints, result);
  if (kStage == kBlendGrads)
    blend_grad_at<R, D>(p, n, point, grad, plain, mipmap, grid, footprints, result, grid_grad,
                        footprint_grad);
  if (kStage == kScatter) {
    scatter_at<R, D>(p, n, point, 0, p.channels, grad, grid, footprints,
                     [&](i64 at, R amount) { atomicAdd(result + at, amount); });
  }
}

}  // namespace stn
