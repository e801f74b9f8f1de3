// The sampler's gradient with respect to the image.
#include "cuda/scatter.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_sample_image_grad(const __grid_constant__ SampleParams p, const __grid_constant__ Tiling t,
                          i64 bits, const i64* index, In grad, In source, const u32* peaks,
                          Out sums) {
  if (block_number() >= t.blocks) return;
  const Sampler tile(p, t, source);
  const I m = image_of(p, index, tile.item);
  Scatter scatter(p, bits, peaks, sums);
  for (I row = tile.top; row < tile.bottom; row += tile.step) {
    Stencil stencils[kMostPoints];
    tile.find(row, stencils);
    scatter.prepare(stencils);
    for_each_channel(p, t, tile, [&](I c) {
      Values<R> g[kMostPoints];
      STN_UNROLL
      for (int i = 0; i < kPoints; ++i) {
        const I at = out_offset(p, stencils[i].point);
        g[i] = load<R>(out_channel(p, grad, tile.item, c), kDType, at, kVector);
      }
      STN_UNROLL
      for (int i = 0; i < kPoints; ++i) scatter.add(stencils[i], i, m, c, g[i].at);
    });
  }
}

}  // namespace stn
