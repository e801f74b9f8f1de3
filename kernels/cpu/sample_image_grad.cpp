// The gradient of the sampler's image: every point adds its share to the pixels that it read.
//
// No two threads add to the same memory, so the result has the same bits on every run. They take
// different images or channels, and when those are too few, private copies that are summed at the
// end.
#include "cpu/kernels.h"
#include "cpu/stencil.h"

namespace stn {
namespace {

template <class S>
using TileOf = Tile<typename S::R, S::D>;

// Lanes hold points. Two of them may hit one pixel, so the additions are scalar.
template <class S, class T>
__attribute__((noinline)) void scatter_plane(const SampleParams& p, const TileOf<S>& tile,
                                             const Stencils<S>& stencils, const T* grad,
                                             typename S::R* plane) {
  using R = typename S::R;
  using V = typename S::V;
  const PlaneStrides strides(p);
  const i64 step = p.out_point_stride;
  constexpr int kRows = S::kPaired ? S::kTaps / 2 : 1;
  V pairs[kTileRuns<R>][kRows][2];
  int live[kTileRuns<R>], lives = 0;
  for (int r = 0; r < tile.runs; ++r) {
    if (!stencils.touches_image[r]) continue;
    const Stencil<S>& stencil = stencils.run[r];
    stencil.prefetch(plane, strides);
    const int count = tile.count[r];
    const V g = load_strided<R>(grad + tile.first[r] * step, step, count);
    if constexpr (S::kPaired) {
      V share[S::kTaps];
      STN_UNROLL
      for (int tap = 0; tap < S::kTaps; ++tap) share[tap] = weigh(stencil.tap_weight(tap), g, V{});
      STN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        pairs[r][row][0] = shuffle<Zip<0>>(share[2 * row], share[2 * row + 1]);
        pairs[r][row][1] = shuffle<Zip<1>>(share[2 * row], share[2 * row + 1]);
      }
      live[lives++] = r;
    } else {
#pragma GCC unroll 1
      for (int tap = 0; tap < S::kTaps; ++tap) {
        const V share = weigh(stencil.tap_weight(tap), g, V{});
        const auto offset = stencil.tap_offset(tap);
        for (int lane = 0; lane < count; ++lane) plane[offset[lane]] += share[lane];
      }
    }
  }
  if constexpr (S::kPaired) {
    // Loading a pair that half overlaps one just stored stalls, and neighbouring points' pairs do
    // overlap. So the same lane of every run goes first. Idle lanes add zero.
    using Pair = Vec<R, 2>;
    for (int lane = 0; lane < S::L; ++lane) {
      for (int i = 0; i < lives; ++i) {
        const int r = live[i];
        R* corner = plane + stencils.run[r].offset[0][0][lane];
        STN_UNROLL
        for (int row = 0; row < kRows; ++row) {
          R* to = corner + (row & 1) * strides.row + (row >> 1) * strides.slice;
          const R* share = reinterpret_cast<const R*>(pairs[r][row]) + 2 * lane;
          store_raw(to, load_raw<Pair>(to) + load_raw<Pair>(share));
        }
      }
    }
  }
}

// Lanes hold channels.
template <class S, class T>
void scatter_channels(const SampleParams& p, const TileOf<S>& tile, const Stencils<S>& stencils,
                      const T* grad, typename S::R* image) {
  using R = typename S::R;
  using V = typename S::V;
  const i64 channels = p.channels, step = p.out_channel_stride;
  for (int r = 0; r < tile.runs; ++r) {
    if (!stencils.touches_image[r]) continue;
    V weight[S::kTaps];
    IndexVec<R> offset[S::kTaps];
    for (int tap = 0; tap < S::kTaps; ++tap) {
      weight[tap] = stencils.run[r].tap_weight(tap);
      offset[tap] = stencils.run[r].tap_offset(tap);
    }
    for (int lane = 0; lane < tile.count[r]; ++lane) {
      const T* from = grad + (tile.first[r] + lane) * p.out_point_stride;
      for_each_vector<S::L>(channels, [&](i64 c, i64 count) STN_LAMBDA {
        const V g = load_strided<R>(from + c * step, step, count);
#pragma GCC unroll 4
        for (int tap = 0; tap < S::kTaps; ++tap) {
          if (weight[tap][lane] == 0) continue;
          R* to = image + offset[tap][lane] + c;
          store(to, mul_add(splat<V>(weight[tap][lane]), g, load<R>(to, count)), count);
        }
      });
    }
  }
}

// Adds channels [first, end) of item n's gradient to `image`.
template <class S>
void scatter_tile(const SampleParams& p, const TileOf<S>& tile, const Stencils<S>& stencils,
                  In grads, i64 n, i64 first, i64 end, typename S::R* image) {
  with_float(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (sizeof(T) <= sizeof(typename S::R)) {
      const T* grad = static_cast<const T*>(grads) + n * p.out_batch_stride;
      if constexpr (!S::kPaired) {
        if (across_channels(p) && p.channels >= 4)
          return scatter_channels(p, tile, stencils, grad, image);
      }
      for (i64 c = first; c < end; ++c) {
        scatter_plane(p, tile, stencils, grad + c * p.out_channel_stride,
                      image + c * p.image_channel_stride);
      }
    }
  });
}

// The copies of the gradient that threads add to. The first is the result itself, if that is of
// type R.
template <class R>
class Copies {
 public:
  Copies(i64 dtype, Out result, i64 size, i64 count)
      : dtype_(dtype),
        result_(result),
        size_(size),
        count_(count),
        in_place_(dtype == (sizeof(R) == 4 ? kFloat32 : kFloat64)),
        scratch_((count - in_place_) * size) {}

  R* operator[](i64 i) const {
    return i < in_place_ ? static_cast<R*>(result_) : scratch_.data() + (i - in_place_) * size_;
  }

  void finish() const {
    if (count_ == in_place_) return;
    constexpr i64 kChunk = 4096;
    parallel_for(ceil_div(size_, kChunk), threads_for(0.3 * size_ * count_),
                 [&](i64 begin, i64 end) {
                   with_float(dtype_, [&](auto tag) {
                     auto* to = static_cast<typename decltype(tag)::type*>(result_);
                     const i64 stop = smaller(end * kChunk, size_);
                     for (i64 i = begin * kChunk; i < stop; i += kLanes<R>) {
                       Vec<R> sum{};
                       for (i64 copy = 0; copy < count_; ++copy)
                         sum += load<R>((*this)[copy] + i, stop - i);
                       store(to + i, sum, stop - i);
                     }
                   });
                 });
  }

 private:
  i64 dtype_;
  Out result_;
  i64 size_, count_, in_place_;
  Scratch<R> scratch_;
};

template <class S>
void backward(const SampleParams& p, In grad, In source, Out image_grad) {
  using R = typename S::R;
  const Tiling<R, S::D> tiling(p.source, true);
  const int threads = threads_for(3 * sampling_cycles(p));
  const i64 pixels = image_pixels(p), tiles = tiling.tiles();
  const i64 readers = p.batch / p.image_batch;  // outputs per image

  // A task owns a contiguous piece of one copy, so channels_last images are not split by channel.
  const bool planar = p.image_stride[0] == 1 &&
                      (p.channels == 1 || p.image_channel_stride == pixels) && !across_channels(p);
  i64 block = planar ? channels_per_pass(p) : p.channels;
  if (planar)
    block =
        smaller(block, ceil_div(p.channels, parts_per_item(p.image_batch, threads, p.channels)));
  const i64 blocks = ceil_div(p.channels, block);
  // A further copy must save more than it costs to clear and to add.
  const i64 affordable = smaller(readers * tiles, 1 + 4 * readers * tiling.points() / pixels);
  const i64 parts =
      smaller(ceil_div<i64>(threads, p.image_batch * blocks), smaller<i64>(affordable, 8));
  const Copies<R> copies(p.dtype, image_grad, p.image_batch * p.channels * pixels, parts);

  parallel_for(p.image_batch * blocks * parts, threads, [&](i64 begin, i64 end) {
    Coordinates<R, S::D> coordinates(p, tiling, source);
    Stencils<S> stencils;
    for (i64 task = begin; task < end; ++task) {
      const i64 part = task % parts, i = task / parts / blocks;
      const i64 first = task / parts % blocks * block, last = smaller(first + block, p.channels);
      R* image = copies[part] + i * p.channels * pixels;
      memset(image + first * pixels, 0, (last - first) * pixels * sizeof(R));
      const i64 stop = part_start(readers * tiles, parts, part + 1);
      for (i64 step = part_start(readers * tiles, parts, part); step < stop; ++step) {
        const i64 n = i + step / tiles;
        coordinates.move_to(n, step % tiles);
        stencils.template find<false>(p, coordinates.tile);
        scatter_tile(p, coordinates.tile, stencils, grad, n, first, last, image);
      }
    }
  });
  copies.finish();
}

}  // namespace

void sample_image_grad(const SampleParams& p, In grad, In source, Out image_grad) {
  with_sampler(p, [&](auto sampler) { backward<decltype(sampler)>(p, grad, source, image_grad); });
}

}  // namespace stn
