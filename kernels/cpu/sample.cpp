// The sampler's forward pass, which implements grid_sample and warp.
#include "cpu/affine_images.h"
#include "cpu/feature_maps.h"
#include "cpu/image_window.h"
#include "cpu/interleaved.h"
#include "cpu/interpolate.h"
#include "cpu/kernels.h"
#include "cpu/nearest.h"
#include "cpu/prefetch.h"

namespace stn {

namespace {

template <class S>
using TileOf = Tile<typename S::R, S::D>;

// Samples one channel at all points of a tile (a block of output points). Each vector lane holds
// one point.
template <class S, class T>
__attribute__((noinline)) void sample_plane(const SampleParams& p, const TileOf<S>& tile,
                                            const Stencils<S>& stencils, const T* plane,
                                            PrefetchTargets<T> upcoming, T* out) {
  const PlaneStrides strides(p);
  const i64 step = p.out_point_stride, ahead = tile.ahead * step;
  for (int r = 0, runs = tile.runs; r < runs; ++r) {
    const Stencil<S>& stencil = stencils.run[r];
    T* to = out + tile.first[r] * step;
    __builtin_prefetch(to + ahead, 1);
    upcoming.prefetch_next_pass(r);
    typename S::V sum = stencil.background;
    if (stencils.touches_image[r]) {
      upcoming.prefetch_next_plane(stencil, strides);
      sum = sample_run(plane, strides, stencil);
    }
    store_strided(to, step, sum, tile.count[r]);
  }
}

// Samples all channels at all points of a tile (a block of output points). Each vector lane holds
// one channel.
template <class S, class T>
void sample_channels(const SampleParams& p, const TileOf<S>& tile, const Stencils<S>& stencils,
                     const T* image, T* out) {
  using V = typename S::V;
  const i64 channels = p.channels, step = p.out_channel_stride, point_stride = p.out_point_stride;
  for (int r = 0; r < tile.runs; ++r) {
    if (r + 4 < tile.runs) prefetch_channels(stencils.run[r + 4], image);
    for (int lane = 0, lanes = tile.count[r]; lane < lanes; ++lane) {
      const Point<S> point(stencils.run[r], lane);
      const V background = splat<V>(stencils.run[r].background[lane]);
      T* to = out + (tile.first[r] + lane) * point_stride;
      for_each_vector<S::L>(channels, [&](i64 c, i64 count) STN_LAMBDA {
        V value[S::kTaps];
        point.fetch(image + c, count, value);
        store_strided(to + c * step, step, interpolate_value(value, point.weight, background),
                      count);
      });
    }
  }
}

// Samples channels [first, end) of batch item n, for one tile (a block of output points).
template <class S>
void sample_tile(const SampleParams& p, const TileOf<S>& tile, const Stencils<S>& stencils,
                 In images, Out output, i64 n, i64 first, i64 end) {
  with_pixel<typename S::R>(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const T* image = static_cast<const T*>(images) + image_of(p, n) * p.image_batch_stride;
    T* out = static_cast<T*>(output) + n * p.out_batch_stride;
    if constexpr (kMayInterleave<S, T>) {
      if (is_interleaved(p)) return sample_interleaved(p, tile, stencils, image, out);
    }
    if constexpr (!S::kAdjacent) {
      if (channels_in_lanes(p)) return sample_channels(p, tile, stencils, image, out);
    }
    prefetch_tile(p, tile, stencils, image + first * p.image_channel_stride);
    const PlanePrefetcher prefetcher(p, tile, n, first, end);
    for (i64 c = first; c < end; ++c) {
      const T* plane = image + c * p.image_channel_stride;
      sample_plane(p, tile, stencils, plane, prefetcher.upcoming(plane, c),
                   out + c * p.out_channel_stride);
    }
  });
}

template <class S>
void forward(const SampleParams& p, In image, In source, Out output) {
  const WindowPlan plan(p, true, /*forward=*/true);
  const Tiling<typename S::R, S::D> tiling(p.source, true, plan.patches);
  const int threads = threads_for(sampling_cycles(p));
  const i64 tiles = tiling.tiles();
  i64 block = plan.channels;
  if (!channels_in_lanes(p) && !is_interleaved(p))
    block = smaller(block, ceil_div(p.channels, ceil_div<i64>(threads, p.batch * tiles)));
  const i64 blocks = ceil_div(p.channels, block);
  const ItemsByImage items(p);

  parallel_for(p.batch * blocks * tiles, threads, [&](i64 begin, i64 end) {
    Coordinates<typename S::R, S::D> coordinates(p, tiling, source);
    Stencils<S> stencils;
    WindowOf<S> window(p, plan, tiling, image);
    for (i64 task = begin; task < end; ++task) {
      // Each value of `pass` stands for one block of channels of one batch item. Batch items that
      // read the same image are processed one after another, while that image is in the cache.
      const i64 pass = task / tiles;
      i64 position = pass / blocks, first = pass % blocks * block;
      if (plan.shared) {
        // The current block of channels is copied once from the image, and all batch items that
        // read this image use that copy. So finish this block for all those items before starting
        // the next block.
        const i64 i = items.image_at(position), start = items.start(i), count = items.count(i);
        position = start + (pass - start * blocks) % count;
        first = (pass - start * blocks) / count * block;
      }
      const i64 n = items.item_at(position), last = smaller(first + block, p.channels);
      if (window.sample(coordinates, n, task % tiles, first, last, output)) continue;
      coordinates.move_to(n, task % tiles);
      stencils.template find<false>(p, coordinates.tile);
      sample_tile(p, coordinates.tile, stencils, image, output, n, first, last);
    }
  });
}

}  // namespace

void sample(const SampleParams& p, In image, In source, Out output) {
  if (sample_feature_maps(p, image, source, output)) return;
  if (sample_affine_images(p, image, source, output)) return;
  with_read_only_sampler(p, [&](auto sampler) {
    using S = decltype(sampler);
    if constexpr (S::K == 1)
      sample_nearest(p, image, source, output);
    else
      forward<S>(p, image, source, output);
  });
}

void sample_regions(const SampleParams& p, In image, In source, In index, Out output) {
  sample(with_index(p, index), image, source, output);
}

}  // namespace stn
