// Computes the "peak" of each channel of each image. The peak is the floating-point exponent of the
// channel's largest finite output gradient, by magnitude. The backward pass of image sampling can
// accumulate the image's gradient in fixed-point numbers, and it uses the peaks to choose the scale
// of those numbers. The caller must first fill `peaks` with zeros.
#include "cuda/fixed_point.h"
#include "cuda/stencil.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_find_peaks(const __grid_constant__ SampleParams p, const __grid_constant__ Tiling t,
                   const i64* index, In grad, u32* peaks) {
  if (block_number() >= t.blocks) return;
  const Tile tile(p.source, t);
  const I m = image_of(p, index, tile.item);
  const I first = tile.group * I(t.channels);
  const I end = first + smaller(I(t.channels), I(p.channels) - first);
  for (I next = first; next < end; next += kLanes) {
    // A thread whose channel would be past `end` processes the last channel again. It can't skip
    // the iteration, because every thread of the warp must call exchange().
    const I c = smaller(next + tile.lane, end - 1);
    const In channel = out_channel(p, grad, tile.item, c);
    u32 peak = 0;
#pragma unroll 2
    for (I row = tile.top; row < tile.bottom; row += tile.step) {
      STN_UNROLL
      for (int i = 0; i < kPoints; ++i) {
        const R g = load_one<R>(channel, kDType, out_offset(p, tile.point(row, i)));
        peak = larger(peak, exponent_of(g));
      }
    }
    STN_UNROLL
    for (int distance = kLanes; distance < kWarp; distance *= 2) {
      peak = larger(peak, exchange(peak, distance));
    }
    if (threadIdx.x % kWarp < kLanes) atomicMax(peaks + peak_of(p, m, c), peak);
  }
}

}  // namespace stn
