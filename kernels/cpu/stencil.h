// A tile's taps and weights.
#pragma once

#include "cpu/sources.h"

namespace stn {

// The compile-time facts of a sampler. When Adjacent, each axis's taps are neighbors in the image
// and a row's lie together in memory, so a point needs one offset, and one load per row.
template <class Real, int Rank, int TapsPerAxis, bool IsAdjacent>
struct Sampler {
  using R = Real;
  using V = Vec<R>;
  static constexpr int D = Rank, K = TapsPerAxis, L = kLanes<R>;
  static constexpr bool kAdjacent = IsAdjacent;
  static constexpr bool kOneOffset = IsAdjacent || K == 1;
  static constexpr int kTaps = D == 2 ? K * K : K * K * K;

  // Which of its K taps axis a contributes to `tap`.
  static constexpr int along(int tap, int a) {
    return (a == 0 ? tap : a == 1 ? tap / K : tap / K / K) % K;
  }
};

inline i64 image_pixels(const SampleParams& p) {
  return p.image_size[0] * p.image_size[1] * p.image_size[2];
}

// Whether to put channels in the lanes, rather than points.
inline bool across_channels(const SampleParams& p) {
  return p.image_channel_stride == 1 && p.channels >= 4;
}

inline bool has_adjacent_taps(const SampleParams& p) {
  bool adjacent = true;
  for (int a = 0; a < p.source.ndim; ++a)
    adjacent &= p.image_size[a] >= p.taps && p.padding[a] != kCircular;
  return adjacent;
}

inline bool has_planar_rows(const SampleParams& p) {
  return p.image_stride[0] == 1 && !across_channels(p) && has_adjacent_taps(p);
}

inline bool can_pair(const SampleParams& p) { return p.taps == 2 && has_planar_rows(p); }

// A picture as decoders leave it, with two to four channels side by side (interleaved.h).
inline bool is_interleaved(const SampleParams& p) {
  return kLanes<float> >= 4 && p.source.ndim == 2 && !p.source.use_double && p.taps == 2 &&
         (p.dtype == kUInt8 || p.dtype == kFloat32) && p.channels >= 2 && p.channels <= 4 &&
         p.image_channel_stride == 1 && p.image_stride[0] == p.channels &&
         p.image_stride[1] >= p.image_size[0] * p.channels && has_adjacent_taps(p);
}

using Bilinear = Sampler<float, 2, 2, true>;
using Bicubic = Sampler<float, 2, 4, true>;

// Calls body(Sampler<...>) for these parameters.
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

// The same for a pass that only reads the image, and so may load more than the taps at once.
template <class F>
STN_INLINE void with_reading_sampler(const SampleParams& p, F body) {
  if (is_interleaved(p)) return body(Bilinear{});
  if (p.taps == 4 && p.source.ndim == 2 && !p.source.use_double && has_planar_rows(p))
    return body(Bicubic{});
  with_sampler(p, body);
}

// Calls body(Tag<T>) for the image's type. Python asks for double whenever the image is float64.
template <class R, class F>
STN_INLINE void with_pixel(i64 dtype, F body) {
  if (dtype == kUInt8) return body(Tag<u8>{});
  with_float(dtype, [&](auto tag) {
    if constexpr (sizeof(typename decltype(tag)::type) <= sizeof(R)) body(tag);
  });
}

inline double sampling_cycles(const SampleParams& p) {
  const double taps = double(p.taps * p.taps * (p.source.ndim == 3 ? p.taps : 1));
  const double points = double(p.source.size[0] * p.source.size[1] * p.source.size[2]);
  return p.batch * points * (1 + 0.3 * taps * p.channels);
}

struct PlaneStrides {
  i64 row, slice;
  // A bicubic point's four rows count as two slices of two.
  explicit PlaneStrides(const SampleParams& p)
      : row(p.image_stride[1]), slice(p.taps == 4 ? 2 * row : p.image_stride[2]) {}

  // From a point's first row of taps to its k-th.
  STN_INLINE i64 of_row(int k) const { return (k & 1) * row + (k >> 1) * slice; }
};

// The taps of one run. The slopes are apart, so that the passes without them touch less cache.
template <class S>
struct Slopes {
  typename S::V tap[S::D][S::K];
  typename S::V background[S::D];

  // One point's, in every lane.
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

template <class S>
struct Stencil {
  using V = typename S::V;
  using R = typename S::R;
  static constexpr int D = S::D, K = S::K;

  IndexVec<R> offset[S::kOneOffset ? 1 : D][S::kOneOffset ? 1 : K];  // in elements
  V weight[D][K];
  V background;

  STN_INLINE IndexVec<R> tap_offset(int tap) const {
    IndexVec<R> sum = offset[0][S::along(tap, 0)];
    for (int a = 1; !S::kOneOffset && a < D; ++a) sum += offset[a][S::along(tap, a)];
    return sum;
  }

  // Whether every point's taps along x are consecutive in memory, as they are away from the edges.
  STN_INLINE bool rows_are_whole() const {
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

// Moves cubic taps onto four neighboring pixels of the image, each of which gets the weights of
// the taps that read it. The axis is as for find_pair, with four pixels or more.
template <class V, class R>
STN_INLINE Taps<V, 4> slide_together(const Taps<V, 4>& taps, const Axis<R>& axis) {
  const auto& at = taps.index;
  const V lowest = smaller(smaller(at[0], at[1]), smaller(at[2], at[3]));
  // A coordinate too large to tell pixels apart scatters its taps, and only the second has weight.
  const V first = smaller(larger(lowest, at[1] - R(3)), splat<V>(axis.last() - 3));
  Taps<V, 4> slid = taps;
  STN_UNROLL
  for (int j = 0; j < 4; ++j) {
    slid.index[j] = first + R(j);
    STN_UNROLL
    for (int k = 0; k < 4; ++k) {
      const V weight = at[k] == slid.index[j] ? taps.weight[k] : V{};
      const V slope = at[k] == slid.index[j] ? taps.slope[k] : V{};
      slid.weight[j] = k == 0 ? weight : slid.weight[j] + weight;
      slid.slope[j] = k == 0 ? slope : slid.slope[j] + slope;
    }
  }
  return slid;
}

template <class S>
struct Stencils {
  using R = typename S::R;
  using V = typename S::V;
  static constexpr int D = S::D, K = S::K;

  Stencil<S> run[kTileRuns<R>];
  Slopes<S> slopes[kTileRuns<R>];
  bool touches_image[kTileRuns<R>];

  // The slopes are for the coordinates' gradient, and the background for everything else.
  template <bool WithSlopes>
  __attribute__((noinline)) void find(const SampleParams& p, const Tile<R, D>& tile) {
    Axis<R> axis[D];
    Index<R> stride[D];
    bool plain = p.fill == 0;
    for (int a = 0; a < D; ++a) {
      axis[a] = image_axis<R>(p, a);
      stride[a] = Index<R>(p.image_stride[a]);
      plain &= p.padding[a] == kConstant;
    }
    // The usual case gets a copy of the loop from which the other options have dropped out.
    if (S::kOneOffset && plain) {
      for (int a = 0; a < D; ++a) axis[a].padding = kConstant;
      find_all<WithSlopes>(tile, axis, stride, R(0), R(p.undefined));
    } else {
      find_all<WithSlopes>(tile, axis, stride, R(p.fill), R(p.undefined));
    }
  }

 private:
  // Most runs of a large image have all their taps inside it, where no padding rule matters. This
  // gives them the bits of the general way for a third of its work.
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
      // Mirroring about the edge rounds a coordinate, which may take it to the last pixel.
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
          taps[a] = slide_together(find_taps<K>(tile.point[r][a], axis[a]), axis[a]);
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
        if constexpr (K == 4) {  // cubic weights have both signs, so their sum says nothing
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

// How many channels to take through all of an image's tiles at a time. Neighboring tiles read
// the same cache lines, so the channels in hand should fit the second-level cache together.
inline i64 channels_per_pass(const SampleParams& p) {
  if (across_channels(p)) return p.channels;
  const i64 most = larger<i64>(8, 65536 / image_pixels(p));
  return ceil_div(p.channels, ceil_div(p.channels, most));
}

}  // namespace stn
