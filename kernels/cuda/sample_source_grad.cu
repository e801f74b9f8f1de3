// The gradient of sampling with respect to the grid or matrix. This kernel does not compute the
// gradient with respect to the image.
#include "cuda/source_grad.h"

namespace stn {

struct NoScatter {
  STN_INLINE void prepare(const Stencil (&)[kMostPoints]) {}
  STN_INLINE void add(const Stencil&, int, I, I, const R*) const {}
};

extern "C" __global__ void __launch_bounds__(kThreads, resident_blocks(0))
    stn_sample_source_grad(const __grid_constant__ SampleParams p, const __grid_constant__ Tiling t,
                           const i64* index, In grad, In image, In source, Out source_grad) {
  if (block_number() < t.blocks)
    differentiate(p, t, index, grad, image, source, source_grad, NoScatter());
}

}  // namespace stn
