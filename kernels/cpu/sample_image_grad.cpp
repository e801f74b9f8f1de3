// The gradient of the sampler's input image. Every output point adds its gradient, multiplied by
// the interpolation weights, to the pixels that it read.
//
// No two threads add to the same memory, so the result is deterministic. Threads work on different
// images or channels. If there are too few of those, each thread adds to a private copy of the
// gradient, and the copies are summed at the end.
#include "cpu/affine_image_grad.h"
#include "cpu/feature_map_grads.h"
#include "cpu/kernels.h"
#include "cpu/prefetch.h"
#include "cpu/tile_gradient.h"

namespace stn {
namespace {

template <class S>
using TileOf = Tile<typename S::R, S::D>;

// Returns what a run with the output gradient `g` adds to the pixels at one of its taps.
template <class S>
STN_INLINE typename S::V amount_at(const Stencil<S>& stencil, int tap, typename S::V g) {
  const auto weight = stencil.tap_weight(tap);
  return weight != 0 ? weight * g : typename S::V{};
}

// Adds the contribution of a tile (a block of output points) to one channel of the image's
// gradient. Each vector lane holds one point. Unused lanes add zero to a valid pixel, which is
// harmless.
template <class S, class T>
__attribute__((noinline)) void scatter_plane(const SampleParams& p, const TileOf<S>& tile,
                                             const Stencils<S>& stencils, const T* grad,
                                             typename S::R* plane) {
  using R = typename S::R;
  const PlaneStrides strides(p);
  const i64 step = p.out_point_stride, ahead = tile.ahead * step;
  for (int r = 0, runs = tile.runs; r < runs; ++r) {
    const T* from = grad + tile.first[r] * step;
    __builtin_prefetch(from + ahead);
    if (!stencils.touches_image[r]) continue;
    const auto g = load_strided<R>(from, step, tile.count[r]);
#pragma GCC unroll 1
    for (int tap = 0; tap < S::kTaps; ++tap) {
      const auto amounts = amount_at(stencils.run[r], tap, g);
      const auto offsets = stencils.run[r].tap_offset(S::kAdjacent ? 0 : tap);
      const auto* offset = lanes_in_memory(offsets);
      const R* amount = lanes_in_memory(amounts);
      R* origin = S::kAdjacent ? plane + strides.of_row(tap / 2) + tap % 2 : plane;
      STN_UNROLL
      for (int lane = 0; lane < S::L; ++lane) origin[offset[lane]] += amount[lane];
    }
  }
}

// The runs of a tile that touch the image, in the order in which scatter_squares processes them.
//
// Neighboring output points add to overlapping pairs of pixels, and the processor stalls when a
// load partly overlaps a recent store. So neighbors must not follow each other closely. This order
// separates vertical neighbors, because it takes every fourth row of the tile before it turns to
// the rows in between. In 3D it takes every seventh row, which separates the slices too.
template <class S>
struct RunOrder {
  using R = typename S::R;
  IndexVec<R> offset[kTileRuns<R>];  // of each point's first tap
  int run[kTileRuns<R>];
  int count;

  RunOrder(const SampleParams& p, const TileOf<S>& tile, const Stencils<S>& stencils) {
    constexpr int kRowsApart = S::D == 2 ? 4 : 7;
    int per_row = 1, kept = 0;
    while (per_row < tile.runs && tile.first[per_row] + S::L / 2 < tile.first[0] + p.source.size[0])
      ++per_row;
    for (int row = 0; row < kRowsApart; ++row) {
      for (int first = row * per_row; first < tile.runs; first += kRowsApart * per_row) {
        for (int r = first; r < smaller(first + per_row, tile.runs); ++r) {
          run[kept] = r;
          offset[kept] = stencils.run[r].offset[0][0];
          kept += stencils.touches_image[r];
        }
      }
    }
    count = kept;
  }
};

// Rearranges four vectors in place, so that each lane's four values are adjacent in memory.
// group_start(l) is the index at which the values of lane l then begin.
template <class V>
STN_INLINE void group_by_lane(V (&x)[4]) {
  if constexpr (kWidth<V> >= 4) {
    transpose_quads(x);
  } else if constexpr (kWidth<V> == 2) {
    const V a = x[0], b = x[1], c = x[2], d = x[3];
    x[0] = shuffle<Zip<0>>(a, b), x[1] = shuffle<Zip<0>>(c, d);
    x[2] = shuffle<Zip<1>>(a, b), x[3] = shuffle<Zip<1>>(c, d);
  }
}
template <int L>
constexpr int group_start(int lane) {
  return L >= 4 ? lane % 4 * L + lane / 4 * 4 : 4 * lane;
}

// Adds four amounts to the 2x2 pixels whose rows begin at `upper` and `lower`.
template <class R>
STN_INLINE void add_square(R* upper, R* lower, const R* amounts) {
  if constexpr (sizeof(R) == 4) {
    // Move each row as one double, so that a single addition updates both rows.
    using Rows = Vec<double, 2>;
    const Rows rows{word_at<double>(upper), word_at<double>(lower)};
    const Rows sums = Rows(Quad(rows) + load_raw<Quad>(amounts));
    const double row[2] = {sums[0], sums[1]};
    memcpy(upper, &row[0], sizeof(double));
    memcpy(lower, &row[1], sizeof(double));
  } else {
    using Row = Vec<R, 2>;
    store_raw(upper, load_raw<Row>(upper) + load_raw<Row>(amounts));
    store_raw(lower, load_raw<Row>(lower) + load_raw<Row>(amounts + 2));
  }
}

// A faster scatter_plane for linear mode, which updates 2x2 pixels at once.
template <class S, class T, class R>
__attribute__((noinline)) void scatter_squares(const SampleParams& p, const TileOf<S>& tile,
                                               const Stencils<S>& stencils,
                                               const RunOrder<S>& order, const T* grad,
                                               PrefetchTargets<R> upcoming, R* plane) {
  using V = typename S::V;
  constexpr int kSquares = S::kTaps / 4;
  const PlaneStrides strides(p);
  const i64 step = p.out_point_stride, ahead = tile.ahead * step;
  const int count = order.count;
  V amounts[kTileRuns<R>][kSquares][4];
  for (int i = 0; i < count; ++i) {
    const int r = order.run[i];
    const T* from = grad + tile.first[r] * step;
    __builtin_prefetch(from + ahead);
    upcoming.prefetch_next_pass(r);
    prefetch_run(stencils.run[r], plane, strides);
    const V g = load_strided<R>(from, step, tile.count[r]);
    for_each_constant<kSquares>([&](auto z) STN_LAMBDA {
      V four[4];
      STN_UNROLL
      for (int k = 0; k < 4; ++k) four[k] = amount_at(stencils.run[r], 4 * z + k, g);
      group_by_lane(four);
      STN_UNROLL
      for (int k = 0; k < 4; ++k) amounts[i][z][k] = four[k];
    });
  }
  // Horizontal neighbors are in adjacent lanes of one run. To separate them, process lane 0 of
  // every run, then lane 1 of every run, and so on.
  for (int lane = 0; lane < S::L; ++lane) {
    const Index<R>* offset = reinterpret_cast<const Index<R>*>(order.offset) + lane;
    const R* amount = reinterpret_cast<const R*>(amounts) + group_start<S::L>(lane);
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) {
      R* corner = plane + offset[i * S::L];
      STN_UNROLL
      for (int z = 0; z < kSquares; ++z) {
        add_square(corner + strides.of_row(2 * z), corner + strides.of_row(2 * z + 1),
                   amount + (i * kSquares + z) * 4 * S::L);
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
      const i64 stride = p.image_channel_stride, out_stride = p.out_channel_stride;
      if constexpr (S::kAdjacent) {
        // Rows that are a multiple of 4096 bytes apart compete for the same few places in the
        // cache. scatter_squares is slow then, because it returns to each cache line many times.
        if (p.image_stride[1] * sizeof *image % 4096 != 0) {
          const RunOrder<S> order(p, tile, stencils);
          const PlanePrefetcher prefetcher(p, tile, n, first, end);
          for (i64 c = first; c < end; ++c) {
            scatter_squares(p, tile, stencils, order, grad + c * out_stride,
                            prefetcher.upcoming(image + c * stride, c), image + c * stride);
          }
          return;
        }
      }
      for (i64 c = first; c < end; ++c) {
        prefetch_tile(p, tile, stencils, image + c * stride);
        scatter_plane(p, tile, stencils, grad + c * out_stride, image + c * stride);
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
  // Tiles of whole rows read the output's gradient in memory order, which is faster than boxes as
  // long as the rows are short.
  const Tiling<R, S::D> tiling(p.source, S::D == 3 || p.source.size[0] > 400);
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
  if (affine_image_grad(p, grad, grid, image_grad) ||
      feature_map_image_grad(p, grad, grid, image_grad)) {
    if (grid_grad) sample_source_grad(p, grad, image, grid, grid_grad);
    return;
  }
  with_sampler(p, [&](auto sampler) {
    backward<decltype(sampler)>(p, grad, image, grid, image_grad, grid_grad);
  });
}

}  // namespace stn
