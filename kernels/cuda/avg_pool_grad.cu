// The gradient of average pooling. Each input pixel sums the gradients of all windows that contain
// it, each divided by that window's divisor.
#include "cuda/pool.h"

namespace stn {

STN_INLINE void gather_from_windows(const Pixel<false>& pixel, In grad, Out input_grad) {
  Values<R> sum = {};
  pixel.for_each_member([&](I x, I y, I z, bool is_valid) {
    const Values<R> g = pixel.load<R>(grad, kDType, pixel.position_of(x, y, z));
    const R weight = reciprocal(pixel.divisor(x, y, z));
    STN_UNROLL
    for (int v = 0; v < kVector; ++v) {
      sum.at[v] = is_valid ? mul_add(g.at[v], weight, sum.at[v]) : sum.at[v];
    }
  });
  Values<R> sums[kMostValues];
  STN_UNROLL
  for (int r = 0; r < kRun; ++r) sums[r] = sum;
  if (pixel.writes) pixel.target.store_runs(input_grad, kDType, kRun, sums);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_avg_pool_grad(const __grid_constant__ PoolParams p,
                      const __grid_constant__ PoolLayout layout, In grad, Out input_grad) {
  Pixel<false> pixel(p, layout);
  do {
    gather_from_windows(pixel, grad, input_grad);
  } while (pixel.next(layout));
}

}  // namespace stn
