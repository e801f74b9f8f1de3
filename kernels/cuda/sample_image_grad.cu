// The gradient of the sampler's image: every point adds its share to the pixels that it read.
//
// `sums` starts at zero and is laid out as the gradient. It holds R if kWords is 0, and otherwise
// fixed-point numbers, for which find_peaks.cu runs before this and from_fixed_point.cu after.
#include "cuda/fixed_point.h"
#include "cuda/stencil.h"

namespace stn {

// Calls add(offset, weight) for the pixels that the point really reads.
template <class F>
STN_INLINE void for_each_tap(const Stencil& stencil, F add) {
  STN_UNROLL
  for (int tap = 0; tap < kTaps; ++tap) {
    const R weight = stencil.tap_weight(tap);
    if (weight != 0 && stencil.point.real) add(stencil.tap_offset(tap), weight);
  }
}

STN_INLINE void add_floats(const Stencil& stencil, R* sums, const R* g) {
  for_each_tap(stencil, [&](I at, R weight) {
    if (kVector == 4) {  // only ever for float32
      atomic_add_four(reinterpret_cast<float*>(sums + at), weight * g[0], weight * g[1],
                      weight * g[2], weight * g[3]);
    } else {
      atomicAdd(sums + at, weight * g[0]);
    }
  });
}

STN_INLINE void add_fixed(const Stencil& stencil, u64* sums, const FixedPoint& fixed, R g) {
  if (g - g == 0) {
    const R scaled = fixed.scaled(g);
    for_each_tap(stencil,
                 [&](I at, R weight) { fixed.add(sums + i64(at) * kWords, weight * scaled); });
  } else {
    for_each_tap(stencil, [&](I at, R weight) {
      fixed.add_non_finite(sums + i64(at) * kWords, weight * g);
    });
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_sample_image_grad(const __grid_constant__ SampleParams p, const __grid_constant__ Tiling t,
                          i64 bits, In grad, In source, const u32* peaks, Out sums) {
  if (block_number() >= t.blocks) return;
  const Sampler tile(p, t, source);
  for (I row = tile.top; row < tile.bottom; row += tile.step) {
    Stencil stencils[kMostPoints];
    tile.find(row, stencils);
    for_each_channel(p, t, tile, [&](I c) {
      Values<R> g[kMostPoints];
      STN_UNROLL
      for (int i = 0; i < kPoints; ++i) {
        const I at = out_offset(p, stencils[i].point);
        g[i] = load<R>(out_channel(p, grad, tile.item, c), kDType, at, kVector);
      }
      const i64 channel = image_offset(p, tile.item, c);
      const FixedPoint fixed(kWords ? read(peaks + peak_of(p, tile.item, c)) : 0, bits);
      STN_UNROLL
      for (int i = 0; i < kPoints; ++i) {
        if (kWords) {
          add_fixed(stencils[i], opaque(reinterpret_cast<u64*>(sums) + channel * kWords), fixed,
                    g[i].at[0]);
        } else {
          add_floats(stencils[i], opaque(reinterpret_cast<R*>(sums) + channel), g[i].at);
        }
      }
    });
  }
}

}  // namespace stn
