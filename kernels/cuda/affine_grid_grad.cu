// The gradient of affine_grid with respect to theta. In this kernel, `p.stride` holds the strides
// of the incoming gradient, which has the shape of the grid.
//
//   kResultDType  the dtype of theta_grad (see MatrixGradient::store_total)
#include "cuda/sources.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_affine_grid_grad(const __grid_constant__ SourceParams p, const __grid_constant__ Tiling t,
                         In grad, Out theta_grad) {
  if (block_number() >= t.blocks) return;
  const Tile tile(p, t);
  const In item = source_item(p, grad, tile.item);
  MatrixGradient matrix_grad;
  for (I row = tile.top; row < tile.bottom; row += tile.step) {
    Values<R> g[kMostPoints];
    STN_UNROLL
    for (int i = 0; i < kPoints; ++i) g[i] = load_grid(p, item, tile.point(row, i));
    STN_UNROLL
    for (int i = 0; i < kPoints; ++i) matrix_grad.add(normalized(p, tile.point(row, i)), g[i].at);
  }
  matrix_grad.store_total(p, theta_grad, kResultDType);
}

}  // namespace stn
