// The gradient of the sampler's grid or matrix. A matrix's is reduced tile by tile, with no grid.
#include "cpu/interpolate.h"
#include "cpu/kernels.h"
#include "cpu/prefetch.h"

namespace stn {
namespace {

// Finds the gradient of a tile's pixel coordinates. One per thread.
template <class S>
class TileGradient {
 public:
  using R = typename S::R;
  using V = typename S::V;
  static constexpr int D = S::D;

  TileGradient(const SampleParams& p, const Tiling<R, D>& tiling, In grad, In image, In source)
      : coordinates(p, tiling, source), p_(p), out_grad_(grad), image_(image) {}

  // For tile t of source s, from channels [first, end) of every image that it serves.
  void compute(i64 s, i64 t, i64 first, i64 end) {
    coordinates.move_to(s, t);
    stencils_.template find<true>(p_, coordinates.tile);
    for (int r = 0, runs = coordinates.tile.runs; r < runs; ++r) {
      // In nearest mode nothing has a slope, and only a poisoned point's NaN remains.
      STN_UNROLL
      for (int a = 0; a < D; ++a) grad[r][a] = S::K == 1 ? stencils_.slopes[r].background[a] : V{};
    }
    const bool shared = p_.source.batch == 1;
    with_float(p_.dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      if constexpr (S::K > 1 && sizeof(T) <= sizeof(R)) {
        for (i64 n = s; n < (shared ? p_.batch : s + 1); ++n) {
          add_image(
              static_cast<const T*>(image_) + (p_.image_batch == 1 ? 0 : n) * p_.image_batch_stride,
              static_cast<const T*>(out_grad_) + n * p_.out_batch_stride, n, first, end);
        }
      }
    });
  }

  void add_to(MatrixGradient<D>& sum) {
    const Tile<R, D>& tile = coordinates.tile;
    if (p_.source.kind == kProjective) {
      const Matrix<R, D> matrix = coordinates.matrix;
      for (int r = 0; r < tile.runs; ++r)
        matrix.projective_backward(tile.position[r], tile.point[r], grad[r]);
      sum.template add_rows<1>(D, tile, grad);
    }
    sum.template add_rows<D>(0, tile, grad);
  }

  Coordinates<R, D> coordinates;
  V grad[kTileRuns<R>][D + 1];  // the last is for the denominator of a projective matrix

 private:
  template <class T>
  void add_image(const T* image, const T* out_grad, i64 n, i64 first, i64 end) {
    if constexpr (!S::kPaired) {
      if (across_channels(p_)) return add_channels(image, out_grad);
    }
    prefetch_tile(p_, coordinates.tile, stencils_, image + first * p_.image_channel_stride);
    const Passes passes(p_, coordinates.tile, n, first, end);
    for (i64 c = first; c < end; ++c) {
      const T* plane = image + c * p_.image_channel_stride;

      add_plane(plane, passes.upcoming(plane, c), out_grad + c * p_.out_channel_stride);
    }
  }

  // Lanes hold points.
  template <class T>
  __attribute__((noinline)) void add_plane(const T* plane, Upcoming<T> upcoming,
                                           const T* out_grad) {
    const Tile<R, D>& tile = coordinates.tile;
    const PlaneStrides strides(p_);
    const i64 step = p_.out_point_stride, ahead = tile.ahead * step;
    for (int r = 0, runs = tile.runs; r < runs; ++r) {
      const Stencil<S>& stencil = stencils_.run[r];
      const Slopes<S>& slopes = stencils_.slopes[r];
      const T* from = out_grad + tile.first[r] * step;
      __builtin_prefetch(from + ahead);
      upcoming.stream(r);
      const V g = load_strided<R>(from, step, tile.count[r]);
      if (stencils_.touches_image[r]) {
        upcoming.follow(stencil, strides);
        V value[S::kTaps];
        fetch_run(plane, strides, stencil, value);
        add_derivatives(value, stencil.weight, slopes, g, grad[r]);
      } else {
        STN_UNROLL
        for (int a = 0; a < D; ++a) grad[r][a] = weigh(slopes.background[a], g, grad[r][a]);
      }
    }
  }

  // Lanes hold channels.
  template <class T>
  __attribute__((noinline)) void add_channels(const T* image, const T* out_grad) {
    const Tile<R, D>& tile = coordinates.tile;
    const i64 channels = p_.channels, step = p_.out_channel_stride;
    for (int r = 0; r < tile.runs; ++r) {
      const Stencil<S>& stencil = stencils_.run[r];
      if (r + 4 < tile.runs) prefetch_channels(stencils_.run[r + 4], image);
      R total[D][S::L] = {};
      for (int lane = 0; lane < tile.count[r]; ++lane) {
        const Point<S> point(stencil, lane);
        const Slopes<S> slopes = stencils_.slopes[r].of_lane(lane);
        const T* from = out_grad + (tile.first[r] + lane) * p_.out_point_stride;
        V sum[D] = {};
        for_each_vector<S::L>(channels, [&](i64 c, i64 count) STN_LAMBDA {
          const V g = load_strided<R>(from + c * step, step, count);
          V value[S::kTaps];
          point.fetch(image + c, count, value);
          V next[D];
          STN_UNROLL
          for (int a = 0; a < D; ++a) next[a] = sum[a];
          add_derivatives(value, point.weight, slopes, g, next);
          STN_UNROLL
          for (int a = 0; a < D; ++a)
            sum[a] = count >= S::L ? next[a] : lane_numbers<V>() < R(count) ? next[a] : sum[a];
        });
        STN_UNROLL
        for (int a = 0; a < D; ++a) total[a][lane] = sum_lanes(sum[a]);
      }
      for (int a = 0; a < D; ++a) grad[r][a] += load<R>(total[a]);
    }
  }

  const SampleParams& p_;
  In out_grad_, image_;
  Stencils<S> stencils_;
};

template <class S>
void backward(const SampleParams& p, In grad, In image, In source, Out source_grad) {
  using R = typename S::R;
  constexpr int D = S::D;
  const Tiling<R, D> tiling(p.source, true);
  const int threads = threads_for(1.5 * sampling_cycles(p));
  const i64 tiles = tiling.tiles();

  if (p.source.kind >= kAffine) {
    const i64 block = channels_per_pass(p), blocks = ceil_div(p.channels, block);
    return reduce_to_matrices<D>(p.source, blocks * tiles, threads, source_grad, [&] {
      return [&, worker = TileGradient<S>(p, tiling, grad, image, source)](
                 i64 s, i64 t, MatrixGradient<D>& sum) mutable {
        const i64 first = t / tiles * block;
        worker.compute(s, t % tiles, first, smaller(first + block, p.channels));
        worker.add_to(sum);
      };
    });
  }

  R scale[D];
  for (int a = 0; a < D; ++a) scale[a] = R(p.source.scale[a]);
  parallel_for(p.source.batch * tiles, threads, [&](i64 begin, i64 end) {
    TileGradient<S> worker(p, tiling, grad, image, source);
    for (i64 task = begin; task < end; ++task) {
      const i64 s = task / tiles;
      worker.compute(s, task % tiles, 0, p.channels);
      store_grid(p.source, source_grad, s, worker.coordinates.tile,
                 [&](int r, Vec<R>(&point)[D]) STN_LAMBDA {
                   STN_UNROLL
                   for (int a = 0; a < D; ++a) point[a] = worker.grad[r][a] * scale[a];
                 });
    }
  });
}

}  // namespace

void sample_source_grad(const SampleParams& p, In grad, In image, In source, Out source_grad) {
  with_sampler(
      p, [&](auto sampler) { backward<decltype(sampler)>(p, grad, image, source, source_grad); });
}

}  // namespace stn
