// The gradient of max pooling. Each input pixel sums the gradients of the windows in which it is
// the maximum.
//
//   kIndexDType  the dtype of the argmax indices
#include "cuda/pool.h"

namespace stn {

STN_INLINE void gather_where_maximal(const Pixel<false>& pixel, In grad, In indices,
                                     Out input_grad) {
  Values<R> sums[kMostValues] = {};
  pixel.for_each_member([&](I x, I y, I z, bool is_valid) {
    const I place = pixel.position_of(x, y, z);
    const Values<I> argmax = pixel.load<I>(indices, kIndexDType, place);
    const Values<R> g = pixel.load<R>(grad, kDType, place);
    STN_UNROLL
    for (int r = 0; r < kRun; ++r) {
      STN_UNROLL
      for (int v = 0; v < kVector; ++v) {
        sums[r].at[v] += is_valid && argmax.at[v] == pixel.position + r ? g.at[v] : R(0);
      }
    }
  });
  if (pixel.writes) pixel.target.store_runs(input_grad, kDType, kRun, sums);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_max_pool_grad(const __grid_constant__ PoolParams p,
                      const __grid_constant__ PoolLayout layout, In grad, In indices,
                      Out input_grad) {
  Pixel<false> pixel(p, layout);
  do {
    gather_where_maximal(pixel, grad, indices, input_grad);
  } while (pixel.next(layout));
}

}  // namespace stn
