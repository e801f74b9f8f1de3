// The sampler's gradient with respect to the grid or matrix that gives the sampling positions. For
// a matrix, each thread block adds up the contributions of its own output points, so no per-point
// gradients are written to memory.
//
// Compile-time option:
//   kResultDType  the dtype of a matrix's gradient (see MatrixGradient::store_total)
#pragma once

#include "cuda/stencil.h"

namespace stn {

// Returns the minimum number of thread blocks per multiprocessor, for the __launch_bounds__ of a
// gradient kernel. For the forward kernel, that number is kBlocks. A gradient kernel needs more
// registers per thread, so `fewer` is subtracted, unless kBlocks is already 1. If the image has one
// or two channels, a thread loads the data of all its output points at once, which needs even more
// registers. The number of blocks is then lowered by another kPoints / 2.
STN_INLINE constexpr int resident_blocks(int fewer) {
  return kBlocks == 1 ? 1 : kBlocks - fewer - (kChannels < 3 ? kPoints / 2 : 0);
}

// Adds one channel's contribution to `sum`, for axis A and all later axes. `sum` is the gradient
// with respect to one sampling position, which is measured in input pixels.
template <int A = 0>
STN_INLINE void add_channel(const Stencil& stencil, const R* value, R fill, R grad, R* sum) {
  R slope = background_slope(stencil.taps, A, fill);
  if (K > 1) slope = interpolate<A>(value, stencil.weight, stencil.slope, slope);
  sum[A] = add_weighted(slope, grad, sum[A]);
  if constexpr (A + 1 < D) add_channel<A + 1>(stencil, value, fill, grad, sum);
}

// Computes this thread block's contribution to the gradient of the grid or matrix. This function
// also passes each value of the output gradient `grad` to the callback `scatter`. The callback can
// use these values to compute the image's gradient in the same kernel (see scatter.h).
template <class S>
STN_INLINE void differentiate(const SampleParams& p, const Tiling& t, const i64* index, In grad,
                              In image, In source, Out source_grad, S scatter) {
  const Sampler tile(p, t, source);
  // If all images share one grid, each thread loops over the whole batch in order.
  const I end = kKind < kAffine && p.source.batch == 1 ? I(p.batch) : tile.item + 1;
  MatrixGradient matrix_grad;

  for (I row = tile.top; row < tile.bottom; row += tile.step) {
    Stencil stencils[kMostPoints];
    tile.find(row, stencils);
    scatter.prepare(stencils);
    R sum[kMostPoints][D + 1] = {};
#pragma unroll 1
    for (I n = tile.item; n < end; ++n) {
      const I m = image_of(p, index, n);
      for_each_channel(p, t, tile, [&](I c) {
        Values<R> g[kMostPoints];
        R value[kMostPoints][kMostValues][kTaps];
        STN_UNROLL
        for (int i = 0; i < kPoints; ++i) {
          const I at = out_offset(p, stencils[i].point);
          g[i] = load<R>(out_channel(p, grad, n, c), kDType, at, kVector);
          if (K > 1) stencils[i].fetch(image_channel(p, image, m, c), value[i]);
        }
        STN_UNROLL
        for (int i = 0; i < kPoints; ++i) {
          STN_UNROLL
          for (int v = 0; v < kVector; ++v) {
            add_channel(stencils[i], value[i][v], fill_of(p), g[i].at[v], sum[i]);
          }
          scatter.add(stencils[i], i, m, c, g[i].at);
        }
      });
    }

    STN_UNROLL
    for (int i = 0; i < kPoints; ++i) {
      const Point& point = stencils[i].point;
      if (kKind == kProjective) {
        tile.matrix.projective_backward(point.position, stencils[i].pixel, sum[i]);
      }
      if (kKind >= kAffine) {
        matrix_grad.add(point, sum[i]);
      } else {
        STN_UNROLL
        for (int a = 0; a < D; ++a)
          sum[i][a] = sum_across(sum[i][a], kLanes) * R(p.source.scale[a]);
        if (tile.lane == 0) store_grid(p.source, source_grad, tile.item, point, sum[i]);
      }
    }
  }
  if (kKind >= kAffine) matrix_grad.store_total(p.source, source_grad, kResultDType);
}

}  // namespace stn
