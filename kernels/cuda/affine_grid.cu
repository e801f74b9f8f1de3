// Computes affine_grid. It applies the matrix to each output point with the same code as the
// sampling kernels, but stores the resulting coordinates instead of reading an image there.
#include "cuda/sources.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_affine_grid(const __grid_constant__ SourceParams p, const __grid_constant__ Tiling t,
                    In theta, Out grid) {
  if (block_number() >= t.blocks) return;
  const Tile tile(p, t);
  const Matrix<R, D> matrix = load_matrix(p, source_item(p, theta, tile.item));
  for (I row = tile.top; row < tile.bottom; row += tile.step) {
    STN_UNROLL
    for (int i = 0; i < kPoints; ++i) {
      const Point point = normalized(p, tile.point(row, i));
      R entry[D];
      matrix.affine(point.position, entry);
      store_grid(p, grid, tile.item, point, entry);
    }
  }
}

}  // namespace stn
