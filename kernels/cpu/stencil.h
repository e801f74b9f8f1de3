// Computes which input pixels each output point reads (its taps), and their interpolation weights.
// Output points are processed in blocks, called tiles. A tile is divided into runs, each of which
// is one SIMD vector of points. A stencil holds the taps and weights of one run.
#pragma once

#include "cpu/image_index.h"
#include "cpu/sources.h"

namespace stn {

// The compile-time properties of a sampler. IsAdjacent means that the taps (the pixels that a point
// reads) are neighbors along each axis, and are contiguous in memory along x. A point then needs
// only one offset, and one load for each row of taps.
template <class Real, int Rank, int TapsPerAxis, bool IsAdjacent>
struct Sampler {
  using R = Real;
  using V = Vec<R>;
  static constexpr int D = Rank, K = TapsPerAxis, L = kLanes<R>;
  static constexpr bool kAdjacent = IsAdjacent;
  static constexpr bool kOneOffset = IsAdjacent || K == 1;
  static constexpr int kTaps = D == 2 ? K * K : K * K * K;

  // Converts the flat index `tap`, in [0, K^D), to its index along axis a, in [0, K).
  static constexpr int along(int tap, int a) {
    return (a == 0 ? tap : a == 1 ? tap / K : tap / K / K) % K;
  }
};

inline i64 image_pixels(const SampleParams& p) {
  return p.image_size[0] * p.image_size[1] * p.image_size[2];
}

// Returns whether each SIMD vector should hold several channels of one point, instead of one
// channel of several points.
inline bool channels_in_lanes(const SampleParams& p) {
  return p.image_channel_stride == 1 && p.channels >= 4;
}

inline bool has_adjacent_taps(const SampleParams& p) {
  bool adjacent = true;
  for (int a = 0; a < p.source.ndim; ++a)
    adjacent &= p.image_size[a] >= p.taps && p.padding[a] != kCircular;
  return adjacent;
}

inline bool has_planar_rows(const SampleParams& p) {
  return p.image_stride[0] == 1 && !channels_in_lanes(p) && has_adjacent_taps(p);
}

// Returns whether linear interpolation can read two horizontally adjacent pixels with one load.
inline bool can_pair(const SampleParams& p) { return p.taps == 2 && has_planar_rows(p); }

// Returns whether the fast path in interleaved.h applies. It handles 2D images with two to four
// interleaved channels, which is the layout that image decoders produce.
inline bool is_interleaved(const SampleParams& p) {
  return kLanes<float> >= 4 && p.source.ndim == 2 && !p.source.use_double && p.taps == 2 &&
         (p.dtype == kUInt8 || p.dtype == kFloat32) && p.channels >= 2 && p.channels <= 4 &&
         p.image_channel_stride == 1 && p.image_stride[0] == p.channels &&
         p.image_stride[1] >= p.image_size[0] * p.channels && has_adjacent_taps(p);
}

using Bilinear = Sampler<float, 2, 2, true>;
using Bicubic = Sampler<float, 2, 4, true>;

// Calls body(S{}) with the Sampler type S that matches the parameters.
template <class F>
STN_INLINE void with_sampler(const SampleParams& p, F body) {
  with_precision_and_rank(p.source, [&](auto real, auto d) {
    using R = decltype(real);
    if (can_pair(p))
      body(Sampler<R, d, 2, true>{});
    else if (p.taps == 1)
      body(Sampler<R, d, 1, false>{});
    else if (p.taps == 2)
      body(Sampler<R, d, 2, false>{});
    else
      body(Sampler<R, d, 4, false>{});
  });
}

// Calls body(S{}) with the Sampler type S that matches the parameters, as with_sampler() does. But
// this function may also choose faster samplers, which load extra pixels and ignore them. So use it
// only in kernels that read the image and do not write the image's gradient.
template <class F>
STN_INLINE void with_read_only_sampler(const SampleParams& p, F body) {
  if (is_interleaved(p)) return body(Bilinear{});
  if (p.taps == 4 && p.source.ndim == 2 && !p.source.use_double && has_planar_rows(p))
    return body(Bicubic{});
  with_sampler(p, body);
}

// Calls body(Tag<T>{}), where T is the image's element type. T is never wider than the computation
// type R, because the Python caller selects float64 computation for every float64 image.
template <class R, class F>
STN_INLINE void with_pixel(i64 dtype, F body) {
  if (dtype == kUInt8) return body(Tag<u8>{});
  with_float(dtype, [&](auto tag) {
    if constexpr (sizeof(typename decltype(tag)::type) <= sizeof(R)) body(tag);
  });
}

// Estimates the CPU cycles of a forward pass, for choosing the number of threads.
inline double sampling_cycles(const SampleParams& p) {
  const double taps = double(p.taps * p.taps * (p.source.ndim == 3 ? p.taps : 1));
  const double points = double(p.source.size[0] * p.source.size[1] * p.source.size[2]);
  return p.batch * points * (1 + 0.3 * taps * p.channels);
}

struct PlaneStrides {
  i64 row, slice;
  // Trilinear interpolation reads four rows of pixels: two rows in each of two slices. Bicubic
  // interpolation (taps == 4) reads four consecutive rows of one image. In the bicubic case,
  // `slice` is set to twice the row stride, so that of_row() can use the same formula for both.
  explicit PlaneStrides(const SampleParams& p)
      : row(p.image_stride[1]), slice(p.taps == 4 ? 2 * row : p.image_stride[2]) {}

  // One output point reads up to four rows of input pixels, numbered 0 to 3. Returns the memory
  // offset of row `k` relative to row 0.
  STN_INLINE i64 of_row(int k) const { return (k & 1) * row + (k >> 1) * slice; }
};

// The derivatives of the interpolation weights with respect to the coordinates, for one vector of
// output points. They are stored separately from the weights, so that kernels that need only the
// weights use less cache.
template <class S>
struct Slopes {
  typename S::V tap[S::D][S::K];
  typename S::V background[S::D];

  // Returns the derivatives of the one output point in vector lane `lane`, copied to all lanes.
  STN_INLINE Slopes of_lane(int lane) const {
    Slopes point;
    STN_UNROLL
    for (int i = 0; i < S::D * S::K; ++i) {
      point.tap[i / S::K][i % S::K] = splat<typename S::V>(tap[i / S::K][i % S::K][lane]);
      point.background[i / S::K] = splat<typename S::V>(background[i / S::K][lane]);
    }
    return point;
  }
};

// The pixel offsets and interpolation weights of one run (one vector of output points).
template <class S>
struct Stencil {
  using V = typename S::V;
  using R = typename S::R;
  static constexpr int D = S::D, K = S::K;

  // The memory offsets of the input pixels that each point reads, counted in elements from the
  // start of a channel.
  IndexVec<R> offset[S::kOneOffset ? 1 : D][S::kOneOffset ? 1 : K];
  V weight[D][K];
  V background;

  STN_INLINE IndexVec<R> tap_offset(int tap) const {
    IndexVec<R> sum = offset[0][S::along(tap, 0)];
    for (int a = 1; !S::kOneOffset && a < D; ++a) sum += offset[a][S::along(tap, a)];
    return sum;
  }

  // Returns whether the pixels that each point reads along x are consecutive in memory. This is
  // normally true away from the image's edges.
  STN_INLINE bool has_contiguous_rows() const {
    IndexVec<R> gaps{};
    for (int k = 1; !S::kOneOffset && k < K; ++k) gaps |= offset[0][k] - offset[0][0] - k;
    return !any_nonzero(gaps == 0 ? V{} : splat<V>(R(1)));
  }

  STN_INLINE V tap_weight(int tap) const {
    V product = weight[0][S::along(tap, 0)];
    for (int a = 1; a < D; ++a) product *= weight[a][S::along(tap, a)];
    return product;
  }
};

// Cubic interpolation reads four pixels (taps) along an axis. Near the image's edge, padding can
// repeat or reorder them. This function returns equivalent taps that are four consecutive pixels
// inside the image. Each pixel gets the total weight of the original taps that read it. The axis
// must have at least four pixels, and its padding must not be circular.
template <class V, class R>
STN_INLINE Taps<V, 4> make_taps_adjacent(const Taps<V, 4>& taps, const Axis<R>& axis) {
  const auto& at = taps.index;
  const V lowest = smaller(smaller(at[0], at[1]), smaller(at[2], at[3]));
  // If a coordinate is too large for floating point to distinguish adjacent pixels, its taps may be
  // far apart. Only tap 1 has a nonzero weight then, so the four pixels must include it.
  const V first = smaller(larger(lowest, at[1] - R(3)), splat<V>(axis.last() - 3));
  Taps<V, 4> shifted = taps;
  STN_UNROLL
  for (int j = 0; j < 4; ++j) {
    shifted.index[j] = first + R(j);
    STN_UNROLL
    for (int k = 0; k < 4; ++k) {
      const V weight = at[k] == shifted.index[j] ? taps.weight[k] : V{};
      const V slope = at[k] == shifted.index[j] ? taps.slope[k] : V{};
      shifted.weight[j] = k == 0 ? weight : shifted.weight[j] + weight;
      shifted.slope[j] = k == 0 ? slope : shifted.slope[j] + slope;
    }
  }
  return shifted;
}

template <class S>
struct Stencils {
  using R = typename S::R;
  using V = typename S::V;
  static constexpr int D = S::D, K = S::K;

  Stencil<S> run[kTileRuns<R>];
  Slopes<S> slopes[kTileRuns<R>];
  bool touches_image[kTileRuns<R>];

  // Computes the input pixel offsets and interpolation weights of all output points in the tile (a
  // block of points). If `WithSlopes` is true, it also computes the weights' derivatives with
  // respect to the coordinates. If `WithSlopes` is false, it instead computes `background`: the
  // amount that the fill value (the constant outside the image) adds to each output.
  template <bool WithSlopes>
  __attribute__((noinline)) void find(const SampleParams& p, const Tile<R, D>& tile) {
    Axis<R> axis[D];
    Index<R> stride[D];
    for (int a = 0; a < D; ++a) {
      axis[a] = image_axis<R>(p, a);
      stride[a] = Index<R>(p.image_stride[a]);
    }
    find_all<WithSlopes>(tile, axis, stride, R(p.fill), R(p.undefined));
  }

 private:
  // Computes the offsets and weights of the r-th vector of output points, if those points read only
  // pixels inside the image. Returns false if any point may read outside the image. Padding does
  // not matter for interior points, so this function takes a third of the work of the general path,
  // with bit-identical results. Most vectors of a large image qualify.
  template <bool WithSlopes>
  STN_INLINE bool find_interior(int r, const V (&point)[D], const Axis<R> (&axis)[D],
                                const Index<R> (&stride)[D]) {
    IndexVec<R> inside = ~IndexVec<R>{}, corner{};
    STN_UNROLL
    for (int a = 0; a < D; ++a)
      inside &= (point[a] > R(K / 2 - 1)) & (point[a] < axis[a].size - K / 2);
    if (!all_lanes(inside)) return false;
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      V x = point[a];
      // With symmetric padding, the general path adds and subtracts 0.5, which can cause a rounding
      // error. Do the same here to get identical results. Then check that the error did not move
      // the coordinate onto the last pixel.
      if (K == 2 && axis[a].padding == kSymmetric) {
        x = (x + R(0.5)) - R(0.5);
        if (!all_lanes((x > R(0)) & (x < axis[a].last()))) return false;
      }
      const V whole = round_down(x);
      V weight[K], slope[K];
      if constexpr (K == 4) {
        cubic_weights<R>(x - whole, weight, slope);
      } else {
        weight[0] = R(1) - (x - whole);
        weight[1] = R(1) - weight[0];
        slope[0] = splat<V>(R(-1)), slope[1] = splat<V>(R(1));
      }
      corner += (to_index(whole) - (K / 2 - 1)) * stride[a];
      STN_UNROLL
      for (int k = 0; k < K; ++k) {
        run[r].weight[a][k] = weight[k];
        if constexpr (WithSlopes) slopes[r].tap[a][k] = slope[k];
      }
      if constexpr (WithSlopes) slopes[r].background[a] = V{};
    }
    run[r].offset[0][0] = corner;
    if constexpr (!WithSlopes) run[r].background = V{};
    return touches_image[r] = true;
  }

  template <bool WithSlopes>
  STN_INLINE void find_all(const Tile<R, D>& tile, const Axis<R> (&axis)[D],
                           const Index<R> (&stride)[D], R fill, R undefined) {
    for (int r = 0, runs = tile.runs; r < runs; ++r) {
      tile.prefetch_entries(r);
      if constexpr (S::kAdjacent && sizeof(R) == 4) {
        if (find_interior<WithSlopes>(r, tile.point[r], axis, stride)) continue;
      }
      Stencil<S>& stencil = run[r];
      Taps<V, K> taps[D];
      IndexVec<R> corner{};
      V reach{};
      for_each_constant<D>([&](auto a) STN_LAMBDA {
        if constexpr (S::kAdjacent && K == 2) {
          taps[a] = find_pair(tile.point[r][a], axis[a]);
        } else if constexpr (S::kAdjacent) {
          taps[a] = make_taps_adjacent(find_taps<K>(tile.point[r][a], axis[a]), axis[a]);
        } else {
          taps[a] = find_taps<K>(tile.point[r][a], axis[a]);
        }
        corner += to_index(taps[a].index[0]) * stride[a];
        STN_UNROLL
        for (int k = 0; k < K; ++k) {
          if constexpr (!S::kOneOffset)
            stencil.offset[a][k] = to_index(taps[a].index[k]) * stride[a];
          stencil.weight[a][k] = taps[a].weight[k];
          if constexpr (WithSlopes) slopes[r].tap[a][k] = taps[a].slope[k];
        }
        V here = taps[a].inside;
        if constexpr (WithSlopes) here += magnitude(taps[a].inside_slope);
        if constexpr (K == 4) {
          // `here` must be nonzero if the point may read a pixel inside the image. For linear
          // interpolation, it comes from the total weight of such pixels. Cubic weights can be
          // negative and may sum to 0, so compute `here` from the coordinate instead.
          const V x = tile.point[r][a];
          here = splat<V>(R(1));
          if (axis[a].padding == kConstant)
            here = (x > R(-3)) & (x < axis[a].size + 2) ? here : V{};
        }
        reach = a == 0 ? here : smaller(reach, here);
      });
      if constexpr (S::kOneOffset) stencil.offset[0][0] = corner;
      touches_image[r] = any_nonzero(reach);
      if constexpr (WithSlopes) {
        STN_UNROLL
        for (int a = 0; a < D; ++a) slopes[r].background[a] = background_slope(taps, a, fill);
      } else {
        stencil.background = background(taps, fill, undefined);
      }
    }
  }
};

// Returns the number of channels to process in one pass over the output points. Neighboring blocks
// of points read some of the same input pixels. To keep those pixels cached, the channels of one
// pass should fit in the L2 cache together.
inline i64 channels_per_pass(const SampleParams& p) {
  if (channels_in_lanes(p)) return p.channels;
  const i64 limit = larger<i64>(8, 65536 / image_pixels(p));
  return ceil_div(p.channels, ceil_div(p.channels, limit));
}

}  // namespace stn
