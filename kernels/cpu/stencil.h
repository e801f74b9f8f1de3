// A tile's taps and weights, and the ways of reading the image through them.
#pragma once

#include "cpu/gather.h"
#include "cpu/sources.h"

namespace stn {

// The compile-time facts of a sampler. When Paired, each axis's two taps are neighbours (find_pair)
// and x is contiguous, so a point needs one offset, and one load per row.
template <class Real, int Rank, int TapsPerAxis, bool IsPaired>
struct Sampler {
  using R = Real;
  using V = Vec<R>;
  static constexpr int D = Rank, K = TapsPerAxis, L = kLanes<R>;
  static constexpr bool kPaired = IsPaired;
  static constexpr bool kOneOffset = IsPaired || K == 1;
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
  return p.image_channel_stride == 1 && p.channels >= 2;
}

inline bool can_pair(const SampleParams& p) {
  bool possible = p.taps == 2 && p.image_stride[0] == 1 && !across_channels(p);
  for (int a = 0; a < p.source.ndim; ++a)
    possible &= p.image_size[a] >= 2 && p.padding[a] != kCircular;
  return possible;
}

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
  explicit PlaneStrides(const SampleParams& p) : row(p.image_stride[1]), slice(p.image_stride[2]) {}
};

// The taps of one run.
template <class S>
struct Stencil {
  using V = typename S::V;
  using R = typename S::R;
  static constexpr int D = S::D, K = S::K;

  IndexVec<R> offset[S::kOneOffset ? 1 : D][S::kOneOffset ? 1 : K];  // in elements
  V weight[D][K];
  V background;
  V slope[D][K];
  V background_slope[D];

  STN_INLINE IndexVec<R> tap_offset(int tap) const {
    IndexVec<R> sum = offset[0][S::along(tap, 0)];
    for (int a = 1; !S::kOneOffset && a < D; ++a) sum += offset[a][S::along(tap, a)];
    return sum;
  }

  STN_INLINE V tap_weight(int tap) const {
    V product = weight[0][S::along(tap, 0)];
    for (int a = 1; a < D; ++a) product *= weight[a][S::along(tap, a)];
    return product;
  }

  // Asks for the pixels of a few lanes ahead of time, since hardware prefetchers don't follow a
  // rotated row. Over a tile, a few lanes a run reach nearly every cache line that it reads.
  template <class T>
  STN_INLINE void prefetch(const T* plane, PlaneStrides strides) const {
    if constexpr (S::kOneOffset && S::L >= 4) {
      const auto* lanes = lanes_in_memory(offset[0][0]);
      const T* last_row = S::kPaired ? plane + strides.row + strides.slice : plane;
      STN_UNROLL
      for (int i = 0; i < S::L; i += 4)
        __builtin_prefetch((i & 4 ? last_row : plane) + lanes[i + 1]);
    }
  }
};

template <class S>
struct Stencils {
  using R = typename S::R;
  using V = typename S::V;
  static constexpr int D = S::D, K = S::K;

  Stencil<S> run[kTileRuns<R>];
  bool touches_image[kTileRuns<R>];

  // The slopes are for the coordinates' gradient, and the background for everything else.
  template <bool Slopes>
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
      find_all<Slopes>(tile, axis, stride, R(0), R(p.undefined));
    } else {
      find_all<Slopes>(tile, axis, stride, R(p.fill), R(p.undefined));
    }
  }

  // For a tile's first plane. Each later one is asked for while the one before it is read.
  template <class T>
  STN_INLINE void prefetch(const SampleParams& p, const Tile<R, D>& tile, const T* plane) const {
    if (image_pixels(p) <= 4096) return;  // small images come in memory order
    const PlaneStrides strides(p);
    for (int r = 0, runs = tile.runs; r < runs; ++r) run[r].prefetch(plane, strides);
  }

 private:
  template <bool Slopes>
  STN_INLINE void find_all(const Tile<R, D>& tile, const Axis<R> (&axis)[D],
                           const Index<R> (&stride)[D], R fill, R undefined) {
    for (int r = 0, runs = tile.runs; r < runs; ++r) {
      Stencil<S>& stencil = run[r];
      Taps<V, K> taps[D];
      IndexVec<R> corner{};
      V reach{};
      for_each_constant<D>([&](auto a) STN_LAMBDA {
        if constexpr (S::kPaired) {
          taps[a] = find_pair(tile.point[r][a], axis[a]);
        } else {
          taps[a] = find_taps<K>(tile.point[r][a], axis[a]);
        }
        corner += to_index(taps[a].index[0]) * (S::kPaired && a == 0 ? 1 : stride[a]);
        STN_UNROLL
        for (int k = 0; k < K; ++k) {
          if constexpr (!S::kOneOffset)
            stencil.offset[a][k] = to_index(taps[a].index[k]) * stride[a];
          stencil.weight[a][k] = taps[a].weight[k];
          if constexpr (Slopes) stencil.slope[a][k] = taps[a].slope[k];
        }
        V here = magnitude(taps[a].inside);
        if constexpr (Slopes) here += magnitude(taps[a].inside_slope);
        reach = a == 0 ? here : smaller(reach, here);
      });
      if constexpr (S::kOneOffset) stencil.offset[0][0] = corner;
      // Cubic weights have both signs, so their sum says nothing.
      touches_image[r] = K == 4 || any_nonzero(reach);
      if constexpr (Slopes) {
        STN_UNROLL
        for (int a = 0; a < D; ++a) stencil.background_slope[a] = background_slope(taps, a, fill);
      } else {
        stencil.background = background(taps, fill, undefined);
      }
    }
  }
};

// Reads every tap of a run from one channel.
template <class S, class T>
STN_INLINE void fetch_run(const T* plane, PlaneStrides strides, const Stencil<S>& stencil,
                          typename S::V (&value)[S::kTaps]) {
  using R = typename S::R;
  if constexpr (S::kPaired) {
    STN_UNROLL
    for (int row = 0; row < S::kTaps / 2; ++row) {
      const T* from = plane + (row & 1) * strides.row + (row >> 1) * strides.slice;
      gather_pairs<R>(from, lanes_in_memory(stencil.offset[0][0]), value[2 * row],
                      value[2 * row + 1]);
    }
  } else if constexpr (S::K == 1) {
    value[0] = gather<R>(plane, lanes_in_memory(stencil.offset[0][0]));
  } else {
    IndexVec<R> offset[S::kTaps];
    for (int tap = 0; tap < S::kTaps; ++tap) offset[tap] = stencil.tap_offset(tap);
#pragma GCC unroll 1
    for (int tap = 0; tap < S::kTaps; ++tap)
      value[tap] = gather<R>(plane, lanes_in_memory(offset[tap]));
  }
}

// One point of a run, with its weights in every lane, for work across channels.
template <class S>
struct Point {
  using V = typename S::V;
  using R = typename S::R;
  static constexpr int D = S::D, K = S::K;

  Index<R> offset[D][K];
  V weight[D][K];
  V slope[D][K];

  STN_INLINE Point(const Stencil<S>& stencil, int lane, bool slopes) {
    STN_UNROLL
    for (int i = 0; i < D * K; ++i) {
      offset[i / K][i % K] = S::kOneOffset && i > 0 ? 0 : stencil.offset[i / K][i % K][lane];
      weight[i / K][i % K] = splat<V>(stencil.weight[i / K][i % K][lane]);
      slope[i / K][i % K] = slopes ? splat<V>(stencil.slope[i / K][i % K][lane]) : V{};
    }
  }

  STN_INLINE i64 tap_offset(int tap) const {
    i64 sum = 0;
    STN_UNROLL
    for (int a = 0; a < D; ++a) sum += offset[a][S::along(tap, a)];
    return sum;
  }

  template <class T>
  STN_INLINE void fetch(const T* channel, i64 count, V (&value)[S::kTaps]) const {
    STN_UNROLL
    for (int tap = 0; tap < S::kTaps; ++tap) value[tap] = load<R>(channel + tap_offset(tap), count);
  }
};

// How many channels to take through all of an image's tiles at a time. Neighbouring tiles read
// the same cache lines, so the channels in hand should fit the second-level cache together.
inline i64 channels_per_pass(const SampleParams& p) {
  if (across_channels(p)) return p.channels;
  const i64 most = larger<i64>(8, 65536 / image_pixels(p));
  return ceil_div(p.channels, ceil_div(p.channels, most));
}

}  // namespace stn
