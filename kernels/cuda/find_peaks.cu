// The exponent of each image's largest finite gradient, which sets its fixed-point scale.
#include "cuda/fixed_point.h"
#include "cuda/stencil.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads)
    find_peaks(const __grid_constant__ SampleParams p, const __grid_constant__ Tiling t, In grad,
               u64* peaks) {
  if (block_number() >= t.blocks) return;
  const Tile tile(p.source, t);
  u32 peak = 0;
  for (I row = tile.top; row < tile.bottom; row += tile.step) {
    for_each_channel(p, t, tile, [&](I c) {
      STN_UNROLL
      for (int i = 0; i < kPoints; ++i) {
        const I at = out_offset(p, tile.point(row, i));
        const R g = load_one<R>(out_channel(p, grad, tile.item, c), kDType, at);
        peak = larger(peak, exponent_of(g));
      }
    });
  }
  for (u32 distance = 1; distance < blockDim.x; distance *= 2) {
    peak = larger(peak, exchange(peak, distance));
  }
  if (threadIdx.x == 0) atomicMax(peaks + (p.image_batch == 1 ? 0 : tile.item), u64(peak));
}

}  // namespace stn
