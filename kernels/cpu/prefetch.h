// Prefetches input pixels before the sampler reads them. A rotated output row reads the input along
// a slanted line, whose addresses hardware prefetchers cannot predict. Without software
// prefetching, sampling a large image takes two to three times as long.
#pragma once

#include "cpu/gather.h"
#include "cpu/stencil.h"

namespace stn {

// Prefetches the input pixels of every fourth point in one SIMD vector of output points.
// Neighboring points share cache lines, so this covers nearly every cache line that will be read.
template <class S, class T>
STN_INLINE void prefetch_run(const Stencil<S>& stencil, const T* plane, PlaneStrides strides) {
  if constexpr (S::kOneOffset && S::L >= 4) {
    const auto* lanes = lanes_in_memory(stencil.offset[0][0]);
    const T* last_row = S::kAdjacent ? plane + strides.of_row(3) : plane;
    STN_UNROLL
    for (int i = 0; i < S::L; i += 4) __builtin_prefetch((i & 4 ? last_row : plane) + lanes[i + 1]);
  }
}

// Prefetches input pixels for every second point in one SIMD vector of output points. `stencil`
// holds the offsets of the pixels that each point reads. This function is for the case that
// `stencil` stores several offsets per point, as it does for channels_last images.
template <class S, class T>
STN_INLINE void prefetch_channels(const Stencil<S>& stencil, const T* image) {
  const auto first = stencil.tap_offset(0), last = stencil.tap_offset(S::kTaps - 1);
  STN_UNROLL
  for (int i = 0; i < S::L; i += 2)
    __builtin_prefetch(image + lanes_in_memory(i & 2 ? last : first)[i]);
}

inline bool is_small_image(const SampleParams& p) { return image_pixels(p) <= 4096; }

inline bool fits_cache(const SampleParams& p, i64 planes) {
  return image_pixels(p) * planes <= 1 << 19;
}

// Prefetches the input pixels that a tile (a block of output points) reads from `plane`, which is
// the first image channel to be sampled. Later channels need no such call, because each is
// prefetched while the previous channel is being read.
template <class S, class T>
STN_INLINE void prefetch_tile(const SampleParams& p, const Tile<typename S::R, S::D>& tile,
                              const Stencils<S>& stencils, const T* plane) {
  if (is_small_image(p)) return;
  const PlaneStrides strides(p);
  for (int r = 0, runs = tile.runs; r < runs; ++r) {
    if constexpr (S::kOneOffset)
      prefetch_run(stencils.run[r], plane, strides);
    else
      prefetch_channels(stencils.run[r], plane);
  }
}

// Estimates the offset, in elements, from the input pixels of this tile (block of output points) to
// those of the next tile. It extrapolates the coordinates linearly. Returns 0 if the estimate is
// too large or not finite.
template <class R, int D>
i64 step_to_next_tile(const SampleParams& p, const Tile<R, D>& tile) {
  i64 step = 0;
  for (int a = 0; kLanes<R> > 1 && a < D; ++a) {
    const auto& x = tile.point[0][a];
    const R pixels = (x[kLanes<R> > 1] - x[0]) * R(Tiling<R, D>::kBox[0]);
    if (!(magnitude(pixels) < R(1024))) return 0;
    step += i64(pixels) * p.image_stride[a];
  }
  return step;
}

// The addresses to prefetch while a tile (a block of output points) reads one plane (one channel of
// one image). The sampler works in passes. In each pass, it samples one group of planes for all
// tiles.
template <class T>
struct PrefetchTargets {
  const T* next_plane;  // the next plane that this tile reads, or null
  const T* next_pass;   // the first address to prefetch in a plane of the next pass
  i64 step;

  template <class S>
  STN_INLINE void prefetch_next_plane(const Stencil<S>& stencil, PlaneStrides strides) const {
    if (next_plane) prefetch_run(stencil, next_plane, strides);
  }

  STN_INLINE void prefetch_next_pass(int r) const {
    constexpr i64 kLine = 64 / sizeof(T);
    __builtin_prefetch(next_pass + r * step, 0, 2);
    if (__builtin_expect(step <= 2 * kLine, 1)) return;
    for (i64 i = kLine; i < step; i += kLine) __builtin_prefetch(next_pass + r * step + i, 0, 2);
  }
};

// Chooses what to prefetch during one pass of the sampler over the output points. The pass samples
// channels [first, end) of batch item n, `together` channels at a time. Meanwhile, the channels of
// the next pass are prefetched in memory order. That prefetching is done only if those channels fit
// in the cache, and if most of their cache lines will be read.
class PlanePrefetcher {
 public:
  template <class R, int D>
  PlanePrefetcher(const SampleParams& p, const Tile<R, D>& tile, i64 n, i64 first, i64 end,
                  i64 together = 1)
      : stride_(together * p.image_channel_stride), last_(end - together) {
    const i64 pixels = image_pixels(p),
              points = p.source.size[0] * p.source.size[1] * p.source.size[2];
    // Prefetch whole channels only if the image has at most `reduction` pixels per output point.
    // The limit is normally 2. With up to 12 pixels per point, most cache lines of a 2D image are
    // still read, but prefetching pays off only if the input batch is too large for the cache. So
    // the limit is 12 for such a batch.
    const i64 reduction = D == 2 && p.image_batch * p.channels * pixels > 1 << 21 ? 12 : 2;
    const bool worthwhile =
        p.image_stride[0] == 1 && pixels <= reduction * points && fits_cache(p, end - first);
    if (!worthwhile || (end == p.channels && (p.index || n + 1 >= p.image_batch))) return;
    const i64 stride = p.image_channel_stride;
    offset_ = i64(tile.progress * float(pixels)) +
              (end < p.channels ? (end - first) * stride : p.image_batch_stride - first * stride);
    step_ = i64(float(kLanes<R>) * float(pixels) / float(points));
  }

  template <class T>
  PrefetchTargets<T> upcoming(const T* plane, i64 channel) const {
    return {channel < last_ ? plane + stride_ : nullptr, plane + offset_, step_};
  }

 private:
  i64 stride_, last_, offset_ = 0, step_ = 0;
};

}  // namespace stn
