// The gradient of the sampler's input image. Every output point adds its gradient, multiplied by
// the interpolation weights, to the pixels that it read.
//
// No two threads add to the same memory, so the result is deterministic. Threads work on different
// images or channels. If there are too few of those, each thread adds to a private copy of the
// gradient, and the copies are summed at the end.
#include "cpu/kernels.h"
#include "cpu/prefetch.h"
#include "cpu/tile_gradient.h"

namespace stn {
namespace {

template <class S>
using TileOf = Tile<typename S::R, S::D>;

// Adds `Count` groups of `Width` consecutive values to each of `Rows` rows of an image plane.
// Groups may overlap, so they are added one after another. All offsets are loaded first, because a
// load that comes after the stores might have to wait for them.
template <int Count, int Rows, int Width, class R, class Offset, class Amount>
STN_INLINE void add_sequentially(R* plane, PlaneStrides strides, Offset offset_of,
                                 Amount amount_of) {
  using Group = Vec<R, Width>;
  i64 offset[Count];
  STN_UNROLL
  for (int i = 0; i < Count; ++i) offset[i] = offset_of(i);
  STN_UNROLL
  for (int row = 0; row < Rows; ++row) {
    R* origin = plane + strides.of_row(row);
    STN_UNROLL
    for (int i = 0; i < Count; ++i) {
      store_raw(origin + offset[i],
                load_raw<Group>(origin + offset[i]) + load_raw<Group>(amount_of(i, row)));
    }
  }
}

// Adds the contribution of a tile (a block of output points) to one channel of the image's
// gradient. Each vector lane holds one point. Unused lanes add zero to a valid pixel, which is
// harmless.
template <class S, class T>
__attribute__((noinline)) void scatter_plane(const SampleParams& p, const TileOf<S>& tile,
                                             const Stencils<S>& stencils, const T* grad,
                                             typename S::R* plane) {
  using R = typename S::R;
  using V = typename S::V;
  constexpr int kRows = S::kAdjacent ? S::kTaps / 2 : 1, kBatch = 8,
                kLanesAtOnce = S::L < kBatch ? S::L : kBatch;
  const PlaneStrides strides(p);
  const i64 step = p.out_point_stride, ahead = tile.ahead * step;
  struct RunUpdates {
    IndexVec<R> offset;
    V amount[kRows][S::kAdjacent ? 2 : 1];
  } updates[kTileRuns<R>];
  int active_runs = 0;
  for (int r = 0, runs = tile.runs; r < runs; ++r) {
    const T* from = grad + tile.first[r] * step;
    __builtin_prefetch(from + ahead);
    if (!stencils.touches_image[r]) continue;
    const Stencil<S>& stencil = stencils.run[r];
    prefetch_run(stencil, plane, strides);
    const V g = load_strided<R>(from, step, tile.count[r]);
    if constexpr (S::kAdjacent) {
      STN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const V left = add_weighted(stencil.tap_weight(2 * row), g, V{}),
                right = add_weighted(stencil.tap_weight(2 * row + 1), g, V{});
        updates[active_runs].amount[row][0] = shuffle<Zip<0>>(left, right);
        updates[active_runs].amount[row][1] = shuffle<Zip<1>>(left, right);
      }
      updates[active_runs++].offset = stencil.offset[0][0];
    } else if constexpr (S::K == 1) {
      updates[active_runs].amount[0][0] = add_weighted(stencil.tap_weight(0), g, V{});
      updates[active_runs++].offset = stencil.offset[0][0];
    } else {
#pragma GCC unroll 1
      for (int tap = 0; tap < S::kTaps; ++tap) {
        const V amount = add_weighted(stencil.tap_weight(tap), g, V{});
        const auto offset = stencil.tap_offset(tap);
        const auto* offsets = lanes_in_memory(offset);
        const R* amounts = lanes_in_memory(amount);
        for (int lane = 0; lane < S::L; lane += kLanesAtOnce) {
          add_sequentially<kLanesAtOnce, 1, 1>(
              plane, strides, [&](int i) STN_LAMBDA { return offsets[lane + i]; },
              [&](int i, int) STN_LAMBDA { return amounts + lane + i; });
        }
      }
    }
  }
  if constexpr (S::kOneOffset) {
    // Neighboring output points add to overlapping pairs of pixels, and the processor stalls when a
    // load partly overlaps a recent store. Neighboring points are in adjacent lanes of one vector.
    // To avoid processing them one right after the other, process lane 0 of every vector, then lane
    // 1 of every vector, and so on.
    for (; active_runs % kBatch; ++active_runs)
      memset(updates + active_runs, 0, sizeof(RunUpdates));
    for (int lane = 0; lane < S::L; ++lane) {
      for (const RunUpdates* batch = updates; batch < updates + active_runs; batch += kBatch) {
        add_sequentially<kBatch, kRows, S::K>(
            plane, strides, [&](int i) STN_LAMBDA { return batch[i].offset[lane]; },
            [&](int i, int row) STN_LAMBDA {
              return reinterpret_cast<const R*>(batch[i].amount[row]) + S::K * lane;
            });
      }
    }
  }
}

// Adds the contribution of a tile (a block of output points) to all channels of the image's
// gradient. Each vector lane holds one channel.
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

// Adds the contribution of one tile of batch item n to `image`, which accumulates the image's
// gradient. Only channels [first, end) are processed.
template <class S>
void scatter_tile(const SampleParams& p, const TileOf<S>& tile, const Stencils<S>& stencils,
                  In grads, i64 n, i64 first, i64 end, typename S::R* image) {
  with_float(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (sizeof(T) <= sizeof(typename S::R)) {
      const T* grad = static_cast<const T*>(grads) + n * p.out_batch_stride;
      if constexpr (!S::kAdjacent) {
        if (channels_in_lanes(p)) return scatter_channels(p, tile, stencils, grad, image);
      }
      if constexpr (!S::kOneOffset)
        prefetch_tile(p, tile, stencils, image + first * p.image_channel_stride);
      for (i64 c = first; c < end; ++c) {
        scatter_plane(p, tile, stencils, grad + c * p.out_channel_stride,
                      image + c * p.image_channel_stride);
      }
    }
  });
}

// Several buffers for the image's gradient, so that threads can add to the same image without
// conflicts. finish() sums them into `result`. If `result` has element type R, then `result` itself
// serves as the first buffer.
template <class R>
class GradientCopies {
 public:
  GradientCopies(i64 dtype, Out result, i64 size, i64 count)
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

// Computes the image's gradient, and also the grid's gradient if `grid_grad` is not null. Where
// possible, both are computed in one pass, so that each output point's coordinates and weights are
// computed only once.
template <class S>
void backward(const SampleParams& p, In grad, In values, In source, Out image_grad, Out grid_grad) {
  using R = typename S::R;
  const Tiling<R, S::D> tiling(p.source, true);
  const int threads = threads_for(3 * sampling_cycles(p));
  const i64 pixels = image_pixels(p), tiles = tiling.tiles();
  const ItemsByImage items(p);
  // Several batch items of the output can sample the same input image. This is the mean number
  // of such items per image.
  const i64 readers = ceil_div(p.batch, p.image_batch);

  // Each parallel task must write a contiguous range of the gradient's memory. So the channels are
  // divided among tasks only if each channel is contiguous, which is not true for channels_last.
  const bool planar = p.image_stride[0] == 1 &&
                      (p.channels == 1 || p.image_channel_stride == pixels) &&
                      !channels_in_lanes(p);
  i64 block = planar ? channels_per_pass(p) : p.channels;
  if (planar)
    block =
        smaller(block, ceil_div(p.channels, parts_per_item(p.image_batch, threads, p.channels)));
  const i64 blocks = ceil_div(p.channels, block);
  // Threads that work on the same image add to separate copies of its gradient. Limit the number of
  // copies, because each one takes time to clear and to sum.
  const i64 max_copies = smaller(readers * tiles, 1 + 4 * readers * tiling.points() / pixels);
  const i64 parts =
      smaller(ceil_div<i64>(threads, p.image_batch * blocks), smaller<i64>(max_copies, 8));
  const GradientCopies<R> copies(p.dtype, image_grad, p.image_batch * p.channels * pixels, parts);
  const bool single_pass = S::kAdjacent && grid_grad && blocks == 1;

  parallel_for(p.image_batch * blocks * parts, threads, [&](i64 begin, i64 end) {
    TileGradient<S> worker(p, tiling, grad, values, source);
    const TileOf<S>& tile = worker.coordinates.tile;
    for (i64 task = begin; task < end; ++task) {
      const i64 part = task % parts, i = task / parts / blocks;
      const i64 first = task / parts % blocks * block, last = smaller(first + block, p.channels);
      R* image = copies[part] + i * p.channels * pixels;
      memset(image + first * pixels, 0, (last - first) * pixels * sizeof(R));
      const i64 steps = items.count(i) * tiles, stop = part_start(steps, parts, part + 1);
      for (i64 step = part_start(steps, parts, part); step < stop; ++step) {
        const i64 n = items.item_at(items.start(i) + step / tiles);
        if (!single_pass) {
          worker.coordinates.move_to(n, step % tiles);
          worker.stencils.template find<false>(p, tile);
        } else if constexpr (S::kAdjacent) {
          worker.compute(n, step % tiles, first, last);
          worker.store(grid_grad, n);
        }
        scatter_tile(p, tile, worker.stencils, grad, n, first, last, image);
      }
    }
  });
  copies.finish();
  if (grid_grad && !single_pass) sample_source_grad(p, grad, values, source, grid_grad);
}

}  // namespace

void sample_image_grad(const SampleParams& p, In grad, In source, Out image_grad) {
  sample_grads(p, grad, nullptr, source, image_grad, nullptr);
}

void sample_regions_image_grad(const SampleParams& p, In grad, In source, In index,
                               Out image_grad) {
  sample_image_grad(with_index(p, index), grad, source, image_grad);
}

void sample_grads(const SampleParams& p, In grad, In image, In grid, Out image_grad,
                  Out grid_grad) {
  with_sampler(p, [&](auto sampler) {
    backward<decltype(sampler)>(p, grad, image, grid, image_grad, grid_grad);
  });
}

}  // namespace stn
