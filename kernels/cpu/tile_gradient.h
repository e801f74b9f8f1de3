// The gradient of the loss with respect to the sampling coordinates (in input pixels). It is
// computed for one tile (a block of output points) at a time.
#pragma once

#include "cpu/interleaved.h"
#include "cpu/interpolate.h"
#include "cpu/kernels.h"
#include "cpu/prefetch.h"

namespace stn {

// Computes the gradient of the sampling coordinates, for one tile (a block of output points) at a
// time. Each thread has its own instance.
template <class S>
class TileGradient {
 public:
  using R = typename S::R;
  using V = typename S::V;
  static constexpr int D = S::D;

  TileGradient(const SampleParams& p, const Tiling<R, D>& tiling, In grad, In image, In source)
      : coordinates(p, tiling, source), p_(p), out_grad_(grad), image_(image) {}

  // Sets `grad` to the gradient of the coordinates in tile `t` (a block of output points). `s` is
  // the batch index of the grid or matrix. The gradient is summed over channels [first, end) of
  // every image that is sampled with that grid or matrix.
  void compute(i64 s, i64 t, i64 first, i64 end) {
    coordinates.move_to(s, t);
    stencils.template find<true>(p_, coordinates.tile);
    for (int r = 0, runs = coordinates.tile.runs; r < runs; ++r) {
      // In nearest mode the gradient is 0, except at an invalid coordinate, where it is NaN.
      STN_UNROLL
      for (int a = 0; a < D; ++a) grad[r][a] = S::K == 1 ? stencils.slopes[r].background[a] : V{};
    }
    const bool shared = p_.source.batch == 1;
    with_float(p_.dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      if constexpr (S::K > 1 && sizeof(T) <= sizeof(R)) {
        for (i64 n = s; n < (shared ? p_.batch : s + 1); ++n) {
          add_image(static_cast<const T*>(image_) + image_of(p_, n) * p_.image_batch_stride,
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

  void store(Out grid_grad, i64 s) const {
    R scale[D];
    for (int a = 0; a < D; ++a) scale[a] = R(p_.source.scale[a]);
    store_grid(p_.source, grid_grad, s, coordinates.tile, [&](int r, V(&point)[D]) STN_LAMBDA {
      STN_UNROLL
      for (int a = 0; a < D; ++a) point[a] = grad[r][a] * scale[a];
    });
  }

  Coordinates<R, D> coordinates;
  Stencils<S> stencils;
  // The gradient of the coordinates, for each vector of points and each axis. The extra entry, at
  // index D, is for the denominator of a projective transform.
  V grad[kTileRuns<R>][D + 1];

 private:
  template <class T>
  void add_image(const T* image, const T* out_grad, i64 n, i64 first, i64 end) {
    if constexpr (kMayInterleave<S, T>) {
      if (is_interleaved(p_))
        return differentiate_interleaved(p_, coordinates.tile, stencils, image, out_grad, grad);
    }
    if constexpr (!S::kAdjacent) {
      if (channels_in_lanes(p_)) return add_channels(image, out_grad);
    }
    // Process four channels at a time if all the channels fit in the cache. Otherwise process one
    // at a time, so that the next channel can be prefetched meanwhile.
    const i64 together = fits_cache(p_, end - first) ? 4 : 1, stride = p_.image_channel_stride;
    for (i64 c = first; c < smaller(first + together, end); ++c)
      prefetch_tile(p_, coordinates.tile, stencils, image + c * stride);
    const PlanePrefetcher prefetcher(p_, coordinates.tile, n, first, end, together);
    for (i64 c = first; c < end; c += together) {
      add_planes(image + c * stride, out_grad + c * p_.out_channel_stride,
                 smaller(together, end - c), prefetcher, c);
    }
  }

  // Adds the contribution of `count` channels to `grad`, with one output point in each vector lane.
  // The derivative of the interpolation is linear in the pixel values, so it does not have to be
  // computed per channel. Each channel's pixels are multiplied by that channel's output gradient,
  // and the derivative is computed once, from the sum over the channels.
  template <class T>
  __attribute__((noinline)) void add_planes(const T* planes, const T* out_grad, i64 count,
                                            const PlanePrefetcher prefetcher, i64 channel) {
    const Tile<R, D>& tile = coordinates.tile;
    const PlaneStrides strides(p_);
    const i64 step = p_.out_point_stride, ahead = tile.ahead * step;
    const i64 stride = p_.image_channel_stride, out_stride = p_.out_channel_stride;
    for (int r = 0, runs = tile.runs; r < runs; ++r) {
      const Stencil<S>& stencil = stencils.run[r];
      const Slopes<S>& slopes = stencils.slopes[r];
      const T* grads = out_grad + tile.first[r] * step;
      V total, sum[S::kTaps];
      const auto add_plane = [&](i64 c, auto is_first) STN_LAMBDA {
        const PrefetchTargets<T> upcoming = prefetcher.upcoming(planes + c * stride, channel + c);
        __builtin_prefetch(grads + c * out_stride + ahead);
        upcoming.prefetch_next_pass(r);
        const V g = load_strided<R>(grads + c * out_stride, step, tile.count[r]);
        V value[S::kTaps] = {};
        if (stencils.touches_image[r]) {
          upcoming.prefetch_next_plane(stencil, strides);
          fetch_run(planes + c * stride, strides, stencil, value);
        }
        total = is_first ? g : total + g;
        STN_UNROLL
        for (int tap = 0; tap < S::kTaps; ++tap)
          sum[tap] = is_first ? value[tap] * g : mul_add(value[tap], g, sum[tap]);
      };
      add_plane(0, std::true_type{});
      for (i64 c = 1; c < count; ++c) add_plane(c, std::false_type{});

      V next[D], all;
      for_each_constant<D>([&](auto a) STN_LAMBDA {
        const V rest = mul_add(slopes.background[a], total, grad[r][a]);
        next[a] = interpolate<a, false>(sum, stencil.weight, slopes.tap, rest);
        all = a == 0 ? next[a] : all + next[a];
      });
      if (__builtin_expect(any_nan(all - all), 0)) {
        add_planes_nan_safe(r, planes, grads, count);
        continue;
      }
      STN_UNROLL
      for (int a = 0; a < D; ++a) grad[r][a] = next[a];
    }
  }

  // The slow version of add_planes, for the r-th vector of output points. It is called if the
  // result of add_planes is NaN or infinite. This version skips pixels of weight 0, so that a
  // non-finite pixel affects only the points that use it.
  template <class T>
  __attribute__((noinline, cold)) void add_planes_nan_safe(int r, const T* planes, const T* grads,
                                                           i64 count) {
    for (i64 c = 0; c < count; ++c) {
      const V g = load_strided<R>(grads + c * p_.out_channel_stride, p_.out_point_stride,
                                  coordinates.tile.count[r]);
      V value[S::kTaps];
      fetch_run(planes + c * p_.image_channel_stride, PlaneStrides(p_), stencils.run[r], value);
      add_derivatives(value, stencils.run[r].weight, stencils.slopes[r], g, grad[r]);
    }
  }

  // Adds the contribution of all channels to `grad`, with one channel in each vector lane.
  template <class T>
  __attribute__((noinline)) void add_channels(const T* image, const T* out_grad) {
    const Tile<R, D>& tile = coordinates.tile;
    const i64 channels = p_.channels, step = p_.out_channel_stride;
    for (int r = 0; r < tile.runs; ++r) {
      const Stencil<S>& stencil = stencils.run[r];
      if (r + 4 < tile.runs) prefetch_channels(stencils.run[r + 4], image);
      R total[D][S::L] = {};
      for (int lane = 0; lane < tile.count[r]; ++lane) {
        const Point<S> point(stencil, lane);
        const Slopes<S> slopes = stencils.slopes[r].of_lane(lane);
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
};

}  // namespace stn
