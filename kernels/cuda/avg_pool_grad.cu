// The gradient of average pooling: an input takes its share from every window that it lies in.
#include "cuda/pool.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads)
    avg_pool_grad(const __grid_constant__ PoolParams p, const __grid_constant__ PoolLayout layout,
                  In grad, Out input_grad) {
  const Pixel<false> pixel(p, layout);
  Values<R> sum = {};
  pixel.for_each_member([&](I x, I y, I z, bool counts) {
    const Values<R> g = pixel.load<R>(grad, kDType, pixel.position_of(x, y, z));
    const R share = R(1) / pixel.divisor(x, y, z);
    STN_UNROLL
    for (int v = 0; v < kVector; ++v) {
      sum.at[v] = counts ? mul_add(g.at[v], share, sum.at[v]) : sum.at[v];
    }
  });
  if (pixel.writes) pixel.target.store(input_grad, kDType, sum);
}

}  // namespace stn
