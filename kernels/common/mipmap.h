// Anti-aliased sampling, one point at a time. stn/functional/_antialias.py explains the method.
//
// Every tensor is contiguous. Include this after the device's `read` and `write`.
#pragma once

#include "common/source.h"

namespace stn {

// A level of the mipmap. Level 0 is the image, and a plane's other levels lie one after another.
template <int D>
struct Level {
  i64 size[D], offset;

  STN_INLINE Level(const MipParams& p, int depth) {
    STN_UNROLL
    for (int a = 0; a < D; ++a) size[a] = p.image_size[a];
    offset = -pixels();
    for (int i = 0; i < depth; ++i) descend();
  }

  STN_INLINE void descend() {
    offset += pixels();
    STN_UNROLL
    for (int a = 0; a < D; ++a) size[a] = (size[a] + 1) / 2;
  }

  STN_INLINE i64 pixels() const { return size[0] * size[1] * (D == 3 ? size[D - 1] : 1); }
};

// Consecutive pixels along one axis.
struct Few {
  i64 first;
  int count;
};

// Those of n that pixel j of the next level averages, as in adaptive pooling.
STN_INLINE Few children(i64 j, i64 n) {
  const i64 first = n % 2 ? larger<i64>(2 * j - 1, 0) : 2 * j;
  return {first, int(smaller(2 * j + 2, n) - first)};
}

// The pixels of the next level that average pixel i of n.
STN_INLINE Few parents(i64 i, i64 n) { return {i / 2, 1 + int(n % 2 && i % 2)}; }

STN_INLINE i64 points_of(const MipParams& p) { return p.size[0] * p.size[1] * p.size[2]; }

// One item's grid, read as pixel coordinates in the image.
template <class R, int D>
struct PixelGrid {
  const MipParams& p;
  const R* entries;

  struct Place {
    i64 point, at[D];
  };

  // P is as narrow as the caller's indices, since GPUs are slow to divide in 64 bits.
  template <class P>
  STN_INLINE Place place(P point) const {
    Place found{point, {}};
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      found.at[a] = a == D - 1 ? point : point % P(p.size[a]);
      point /= P(p.size[a]);
    }
    return found;
  }

  STN_INLINE Place beside(Place place, int a, int side) const {
    place.point += side * (a == 0 ? 1 : a == 1 ? p.size[0] : p.size[0] * p.size[1]);
    place.at[a] += side;
    return place;
  }

  STN_INLINE bool holds(const Place& place, int a) const {
    return place.at[a] >= 0 && place.at[a] < p.size[a];
  }

  STN_INLINE R pixel(const Place& place, int a) const {
    const R shift = p.offsets ? R(place.at[a]) : R(p.shift[a]);
    const Axis<R> axis{R(p.image_size[a]), int(p.padding[a])};
    return grid_to_pixel(read<R>(entries + place.point * D + a), R(p.scale[a]), shift, axis);
  }

  // The squared distance to a neighbor, and its gradient at `from`. A NaN point must not blur its
  // neighbors, nor a far one overflow.
  STN_INLINE R edge(const Place& from, int a, int side, R (&slope)[D]) const {
    const Place to = beside(from, a, side);
    R length = 0;
    STN_UNROLL
    for (int k = 0; k < D; ++k) {
      const R step = holds(to, a) ? pixel(from, k) - pixel(to, k) : 0;
      const bool tame = magnitude(step) <= R(kWidestStep);
      const R bounded = tame ? step : step - step == 0 ? R(kWidestStep) : 0;
      slope[k] = tame ? 2 * step : 0;
      length += bounded * bounded;
    }
    return length;
  }

  // The longest of a point's edges, and the share of its gradient that goes to edge `which`.
  STN_INLINE R footprint(const Place& place, int which, R& share) const {
    R widest = 0, slope[D];
    share = 0;
    STN_UNROLL
    for (int e = 0; e < 2 * D; ++e) {
      const R length = edge(place, e / 2, e % 2 * 2 - 1, slope);
      const R taken = length > widest ? 1 : length == widest ? R(0.5) : 0;
      share = e == which ? taken : share * (1 - taken);
      widest = larger(length, widest);
    }
    return widest;
  }
};

template <class R, int D>
STN_INLINE PixelGrid<R, D> grid_of(const MipParams& p, const R* grid, i64 n) {
  return {p, grid + (p.grid_batch == 1 ? 0 : n) * points_of(p) * D};
}

template <class R, int D, class P>
STN_INLINE void footprint_at(const MipParams& p, i64 n, P point, const R* grid, R* footprints) {
  const auto item = grid_of<R, D>(p, grid, n);
  R share;
  write(footprints + n * points_of(p) + point, item.footprint(item.place(point), -1, share));
}

// An edge may be the longest of the points at both of its ends.
template <class R, int D, class P>
STN_INLINE void footprint_grad_at(const MipParams& p, i64 n, P point, const R* grad, const R* grid,
                                  R* grid_grad) {
  const auto item = grid_of<R, D>(p, grid, n);
  const auto here = item.place(point);
  grad += n * points_of(p);
  R sum[D] = {};
  STN_UNROLL
  for (int e = 0; e < 2 * D; ++e) {
    const auto there = item.beside(here, e / 2, e % 2 * 2 - 1);
    if (!item.holds(there, e / 2)) continue;
    R ours, theirs, slope[D];
    item.footprint(here, e, ours);
    item.footprint(there, e ^ 1, theirs);
    item.edge(here, e / 2, e % 2 * 2 - 1, slope);
    const R g =
        weigh(ours, read<R>(grad + point), weigh(theirs, read<R>(grad + there.point), R(0)));
    STN_UNROLL
    for (int k = 0; k < D; ++k) sum[k] = weigh(slope[k], g, sum[k]);
  }
  STN_UNROLL
  for (int k = 0; k < D; ++k)
    write(grid_grad + (n * points_of(p) + point) * D + k, sum[k] * R(p.scale[k]));
}

// The two levels that a footprint lies between.
template <class R>
struct Mix {
  bool blurred;     // or else the plain result is all
  int lower;        // at 0 it is the plain result
  R share[2];       // of the lower level and the one above
  R per_footprint;  // the derivative of share[1]

  STN_INLINE Mix(const MipParams& p, R footprint) {
    const R level = R(log2(larger(footprint, R(1)))) / 2, deepest = R(p.levels);
    blurred = level >= R(kLevelNoise);
    lower = blurred ? int(smaller(level, deepest - 1)) : 0;
    share[1] = smaller(level, deepest) - R(lower);
    share[0] = 1 - share[1];
    per_footprint = level <= deepest ? R(0.72134752044448170) / footprint : 0;  // 1 / (2 ln 2)
  }
};

// A point's taps on those levels.
template <class R, int D>
struct MipPoint : Mix<R> {
  static constexpr int kTaps = 1 << D;

  struct Stencil {
    i64 offset[kTaps];
    R weight[D][2], slope[D][2];  // the slopes are along the grid's entries
    R rest, rest_slope[D];        // the fill's share, and NaN at a NaN point

    STN_INLINE void fetch(const R* plane, R (&value)[kTaps]) const {
      STN_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) value[tap] = read<R>(plane + offset[tap]);
    }
  };

  Stencil on[2];  // level 0 has none

  template <class P>
  STN_INLINE MipPoint(const MipParams& p, i64 n, P point, const R* grid, const R* footprints)
      : Mix<R>(p,
               read<R>(footprints + (p.grid_batch == 1 ? 0 : n) * (p.per_point ? points_of(p) : 1) +
                       (p.per_point ? point : 0))) {
    if (!this->blurred) return;
    const auto entries = grid_of<R, D>(p, grid, n);
    const auto place = entries.place(p.offsets ? point : 0);
    R unit[D], sign[D];
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      auto own = place;
      own.point = point;
      R pixel = entries.pixel(own, a);
      sign[a] = 1;
      const Axis<R> axis{R(p.image_size[a]), int(p.padding[a])};
      // These mirrors lie on pixels that only level 0 has.
      if (axis.padding == kReflect) pixel = bring_inside(pixel, axis, sign[a]) + (pixel - pixel);
      unit[a] = (pixel + R(0.5)) / axis.size;
      sign[a] *= R(p.scale[a]) / axis.size;
    }
    Level<D> where(p, this->lower);
    find(p, where, unit, sign, on[0]);
    where.descend();
    find(p, where, unit, sign, on[1]);
  }

  STN_INLINE static void find(const MipParams& p, const Level<D>& level, const R (&unit)[D],
                              const R (&sign)[D], Stencil& stencil) {
    Taps<R, 2> taps[D];
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      const Axis<R> axis{R(level.size[a]),
                         p.padding[a] == kReflect ? kSymmetric : int(p.padding[a])};
      taps[a] = find_taps<2>(unit[a] * axis.size - R(0.5), axis);
    }
    STN_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      i64 offset = 0;
      STN_UNROLL
      for (int a = D - 1; a >= 0; --a)
        offset =
            offset * level.size[a] + smaller(i64(taps[a].index[tap >> a & 1]), level.size[a] - 1);
      stencil.offset[tap] = level.offset + offset;
    }
    stencil.rest = background(taps, R(p.fill), R(bit_cast<float>(0x7fc00000)));
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      const R chain = sign[a] * R(level.size[a]);
      stencil.rest_slope[a] = background_slope(taps, a, R(p.fill)) * chain;
      STN_UNROLL
      for (int k = 0; k < 2; ++k) {
        stencil.weight[a][k] = taps[a].weight[k];
        stencil.slope[a][k] = taps[a].slope[k] * chain;
      }
    }
  }
};

STN_INLINE i64 plane_of(const MipParams& p, i64 n, i64 c) {
  return ((p.image_batch == 1 ? 0 : n) * p.channels + c) * p.mipmap_length;
}

template <class R, int D, class P>
STN_INLINE void blend_at(const MipParams& p, i64 n, P point, const R* plain, const R* mipmap,
                         const R* grid, const R* footprints, R* output) {
  const MipPoint<R, D> m(p, n, point, grid, footprints);
  for (i64 c = 0; c < p.channels; ++c) {
    const i64 at = (n * p.channels + c) * points_of(p) + point;
    R sum = !m.blurred     ? read<R>(plain + at)
            : m.lower == 0 ? weigh(m.share[0], read<R>(plain + at), R(0))
                           : 0;
    STN_UNROLL
    for (int k = 0; k < 2; ++k) {
      if (!m.blurred || m.lower + k == 0) continue;
      R value[1 << D];
      m.on[k].fetch(mipmap + plane_of(p, n, c), value);
      sum = weigh(m.share[k],
                  interpolate<kValue>(value, m.on[k].weight, m.on[k].slope, m.on[k].rest), sum);
    }
    write(output + at, sum);
  }
}

// The gradients of the grid and the footprint have the output's batch and points.
template <class R, int D, class P>
STN_INLINE void blend_grad_at(const MipParams& p, i64 n, P point, const R* grad, const R* plain,
                              const R* mipmap, const R* grid, const R* footprints, R* plain_grad,
                              R* grid_grad, R* footprint_grad) {
  const MipPoint<R, D> m(p, n, point, grid, footprints);
  R along[D] = {}, deeper = 0;
  for (i64 c = 0; c < p.channels; ++c) {
    const i64 at = (n * p.channels + c) * points_of(p) + point;
    const R g = read<R>(grad + at);
    write(plain_grad + at, !m.blurred ? g : m.lower == 0 ? weigh(m.share[0], g, R(0)) : 0);
    STN_UNROLL
    for (int k = 0; k < 2; ++k) {
      if (!m.blurred) continue;
      const auto& on = m.on[k];
      R value[1 << D], sampled = read<R>(plain + at);
      if (m.lower + k > 0) {
        on.fetch(mipmap + plane_of(p, n, c), value);
        sampled = interpolate<kValue>(value, on.weight, on.slope, on.rest);
        const R part = weigh(m.share[k], g, R(0));
        along[0] = weigh(
            m.share[k] != 0 ? interpolate<0>(value, on.weight, on.slope, on.rest_slope[0]) : 0,
            part, along[0]);
        along[1] = weigh(
            m.share[k] != 0 ? interpolate<1>(value, on.weight, on.slope, on.rest_slope[1]) : 0,
            part, along[1]);
        if constexpr (D == 3)
          along[2] = weigh(
              m.share[k] != 0 ? interpolate<2>(value, on.weight, on.slope, on.rest_slope[2]) : 0,
              part, along[2]);
      }
      if (m.share[k] != 0 || sampled - sampled == 0) deeper += (k ? g : -g) * sampled;
    }
  }
  const i64 at = n * points_of(p) + point;
  STN_UNROLL
  for (int a = 0; a < D; ++a) write(grid_grad + at * D + a, along[a]);
  write(footprint_grad + at, m.blurred ? weigh(m.per_footprint, deeper, R(0)) : 0);
}

// Calls add(element, amount) with the shares of channels [first, end) in the mipmap's gradient.
template <class R, int D, class P, class F>
STN_INLINE void scatter_at(const MipParams& p, i64 n, P point, i64 first, i64 end, const R* grad,
                           const R* grid, const R* footprints, F add) {
  const MipPoint<R, D> m(p, n, point, grid, footprints);
  for (i64 c = first; m.blurred && c < end; ++c) {
    const R g = read<R>(grad + (n * p.channels + c) * points_of(p) + point);
    STN_UNROLL
    for (int i = 0; i < 2 << D; ++i) {
      const int k = i >> D, tap = i % (1 << D);
      R weight = m.share[k];
      STN_UNROLL
      for (int a = 0; a < D; ++a) weight *= m.on[k].weight[a][tap >> a & 1];
      if (m.lower + k > 0 && weight != 0) add(plane_of(p, n, c) + m.on[k].offset[tap], weight * g);
    }
  }
}

}  // namespace stn
