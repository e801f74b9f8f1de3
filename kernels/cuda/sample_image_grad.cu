// The gradient of the sampler's image: every point adds its share to the pixels that it read.
//
// `sums` starts at zero and is laid out as the gradient. It holds R if kWords is 0, and otherwise
// fixed-point numbers, for which find_peaks.cu runs before this and from_fixed_point.cu after.
#include "cuda/fixed_point.h"
#include "cuda/stencil.h"

namespace stn {

STN_INLINE void add_floats(R* to, R weight, const R* g) {
  if (kVector == 4) {  // only ever for float32
    atomic_add_four(reinterpret_cast<float*>(to), weight * g[0], weight * g[1], weight * g[2],
                    weight * g[3]);
  } else {
    atomicAdd(to, weight * g[0]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    sample_image_grad(const __grid_constant__ SampleParams p, const __grid_constant__ Tiling t,
                      i64 bits, In grad, In source, const u64* peaks, Out sums) {
  if (block_number() >= t.blocks) return;
  const Sampler tile(p, t, source);
  const FixedPoint fixed(kWords ? read(peaks + (p.image_batch == 1 ? 0 : tile.item)) : 0, bits);

  for (I row = tile.top; row < tile.bottom; row += tile.step) {
    Stencil stencils[kMostPoints];
    tile.find(row, stencils);
    for_each_channel(p, t, tile, [&](I c) {
      const i64 channel = image_offset(p, tile.item, c);
      Values<R> g[kMostPoints];
      STN_UNROLL
      for (int i = 0; i < kPoints; ++i) {
        const I at = out_offset(p, stencils[i].point);
        g[i] = load<R>(out_channel(p, grad, tile.item, c), kDType, at, kVector);
      }
      STN_UNROLL
      for (int i = 0; i < kPoints; ++i) {
        STN_UNROLL
        for (int tap = 0; tap < kTaps; ++tap) {
          const R weight = stencils[i].tap_weight(tap);
          const I at = stencils[i].tap_offset(tap);
          if (weight == 0 || !stencils[i].point.real) continue;
          if (kWords) {
            u64* sum = reinterpret_cast<u64*>(sums) + (channel + at) * kWords;
            fixed.add(sum, weight * fixed.scaled(g[i].at[0]));
          } else {
            add_floats(reinterpret_cast<R*>(sums) + channel + at, weight, g[i].at);
          }
        }
      }
    });
  }
}

}  // namespace stn
