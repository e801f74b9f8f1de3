// The gradient of max pooling: an input takes that of every window whose argmax it is.
//
//   kIndexDType  of the argmax
#include "cuda/pool.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads)
    max_pool_grad(const __grid_constant__ PoolParams p, const __grid_constant__ PoolLayout layout,
                  In grad, In indices, Out input_grad) {
  const Pixel<false> pixel(p, layout);
  Values<R> sum = {};
  pixel.for_each_member([&](I x, I y, I z, bool counts) {
    const I place = pixel.position_of(x, y, z);
    const Values<I> where = pixel.load<I>(indices, kIndexDType, place);
    const Values<R> g = pixel.load<R>(grad, kDType, place);
    STN_UNROLL
    for (int v = 0; v < kVector; ++v) {
      sum.at[v] += counts && where.at[v] == pixel.position ? g.at[v] : R(0);
    }
  });
  if (pixel.writes) pixel.target.store(input_grad, kDType, sum);
}

}  // namespace stn
