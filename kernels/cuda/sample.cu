// The sampler's forward pass: grid_sample and warp.
#include "cuda/stencil.h"

namespace stn {

// Copies the nearest input pixel to the output without converting it to floating point. This is
// used for those integer dtypes whose values a float can't hold exactly.
STN_INLINE void copy_nearest(const SampleParams& p, const Stencil& stencil, In from, Out to) {
  Values<i64> values = load<i64>(from, kDType, stencil.tap_offset(0), kVector);
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) {
    if (stencil.tap_weight(0) == 0) values.at[v] = p.integer_fill;
  }
  store(to, kDType, out_offset(p, stencil.point), kVector, values.at);
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    stn_sample(const __grid_constant__ SampleParams p, const __grid_constant__ Tiling t,
               const i64* index, In image, In source, Out output) {
  if (block_number() >= t.blocks) return;
  const Sampler tile(p, t, source);
  const I m = image_of(p, index, tile.item);
  const R undefined = kDType < kUInt8 ? R(bit_cast<float>(0x7fc00000)) : R(p.undefined);
  for (I row = tile.top; row < tile.bottom; row += tile.step) {
    Stencil stencils[kMostPoints];
    tile.find(row, stencils);
    for_each_channel(p, t, tile, [&](I c) {
      const In from = image_channel(p, image, m, c);
      const Out to = out_channel(p, output, tile.item, c);
      if (K == 1 && kDType > kUInt8) {
        STN_UNROLL
        for (int i = 0; i < kPoints; ++i) copy_nearest(p, stencils[i], from, to);
        return;
      }
      R value[kMostPoints][kMostValues][kTaps];
      STN_UNROLL
      for (int i = 0; i < kPoints; ++i) stencils[i].fetch(from, value[i]);
      STN_UNROLL
      for (int i = 0; i < kPoints; ++i) {
        const Stencil& stencil = stencils[i];
        const R rest = background(stencil.taps, fill_of(p), undefined);
        R result[kMostValues];
        STN_UNROLL
        for (int v = 0; v < kVector; ++v) {
          result[v] = interpolate<kValue>(value[i][v], stencil.weight, stencil.slope, rest);
        }
        store(to, kDType, out_offset(p, stencil.point), kVector, result);
      }
    });
  }
}

}  // namespace stn
