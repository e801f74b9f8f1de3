// Anti-aliased sampling of one output point. stn/functional/_antialias.py explains the method.
//
// A mipmap is a series of levels, each with half the resolution of the one before. Each output
// point samples the input at some position. The point's footprint is the largest squared distance,
// in input pixels, from that position to the position that a neighboring output point samples. The
// footprint selects two levels, whose samples are blended. `plain` is the result of sampling
// without anti-aliasing. A plane is one channel of one image.
//
// Every tensor is contiguous. Include this file after the header that defines `read` and `write`
// for the device.
#pragma once

#include "common/source.h"

namespace stn {

// The size and memory offset of one mipmap level. Level 0 is the image itself. For each channel,
// levels 1 and higher are stored one after another in a separate buffer.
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

// A range of consecutive pixels along one axis.
struct PixelRange {
  i64 first;
  int count;
};

// Returns the range of fine-level pixels that are averaged into pixel j of the next coarser level.
// n is the length of the axis at the fine level. The ranges are those of adaptive average pooling.
STN_INLINE PixelRange children(i64 j, i64 n) {
  const i64 first = n % 2 ? larger<i64>(2 * j - 1, 0) : 2 * j;
  return {first, int(smaller(2 * j + 2, n) - first)};
}

// Returns the range of coarse-level pixels whose averages include pixel i of the next finer level.
// n is the length of the axis at the fine level.
STN_INLINE PixelRange parents(i64 i, i64 n) { return {i / 2, 1 + int(n % 2 && i % 2)}; }

STN_INLINE i64 points_of(const MipParams& p) { return p.size[0] * p.size[1] * p.size[2]; }

// The sampling grid of one batch item. Its entries are converted to pixel coordinates in the input
// image when they are read.
template <class R, int D>
struct PixelGrid {
  const MipParams& p;
  const R* entries;

  struct GridPoint {
    i64 point, at[D];
  };

  // Converts a flat point index to an index along each axis. P is the caller's index type. It is a
  // template parameter so that GPU code can use a 32-bit type, since 64-bit division is slow there.
  template <class P>
  STN_INLINE GridPoint place(P point) const {
    GridPoint found{point, {}};
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      found.at[a] = a == D - 1 ? point : point % P(p.size[a]);
      point /= P(p.size[a]);
    }
    return found;
  }

  STN_INLINE GridPoint neighbor(GridPoint place, int a, int side) const {
    place.point += side * (a == 0 ? 1 : a == 1 ? p.size[0] : p.size[0] * p.size[1]);
    place.at[a] += side;
    return place;
  }

  STN_INLINE bool contains(const GridPoint& place, int a) const {
    return place.at[a] >= 0 && place.at[a] < p.size[a];
  }

  STN_INLINE R pixel(const GridPoint& place, int a) const {
    const R shift = p.offsets ? R(place.at[a]) : R(p.shift[a]);
    const Axis<R> axis{R(p.image_size[a]), int(p.padding[a])};
    return grid_to_pixel(read<R>(entries + place.point * D + a), R(p.scale[a]), shift, axis);
  }

  // Returns the squared distance from a grid point to its neighbor along axis a, and sets `slope`
  // to the gradient of that distance with respect to the point. A coordinate difference that is not
  // finite counts as 0, so that a NaN point does not blur its neighbors. A huge difference is
  // clamped to avoid overflow.
  STN_INLINE R edge(const GridPoint& from, int a, int side, R (&slope)[D]) const {
    const GridPoint to = neighbor(from, a, side);
    R length = 0;
    STN_UNROLL
    for (int k = 0; k < D; ++k) {
      const R step = contains(to, a) ? pixel(from, k) - pixel(to, k) : 0;
      const bool in_range = magnitude(step) <= R(kWidestStep);
      const R bounded = in_range ? step : step - step == 0 ? R(kWidestStep) : 0;
      slope[k] = in_range ? 2 * step : 0;
      length += bounded * bounded;
    }
    return length;
  }

  // Returns the largest squared distance from a grid point to its 2 * D neighbors. The gradient of
  // this maximum goes to the farthest neighbor, and is split if there is a tie. `fraction` is set
  // to the fraction of the gradient that goes to neighbor number `which`.
  STN_INLINE R footprint(const GridPoint& place, int which, R& fraction) const {
    R widest = 0, slope[D];
    fraction = 0;
    STN_UNROLL
    for (int e = 0; e < 2 * D; ++e) {
      const R length = edge(place, e / 2, e % 2 * 2 - 1, slope);
      const R taken = length > widest ? 1 : length == widest ? R(0.5) : 0;
      fraction = e == which ? taken : fraction * (1 - taken);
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
  R fraction;
  write(footprints + n * points_of(p) + point, item.footprint(item.place(point), -1, fraction));
}

// Writes the gradient of one grid point, given the gradient of the footprints. A point's footprint
// is the squared distance to its farthest neighbor. The distance between this point and a neighbor
// can thus affect both of their footprints, so the gradients of both are added.
template <class R, int D, class P>
STN_INLINE void footprint_grad_at(const MipParams& p, i64 n, P point, const R* grad, const R* grid,
                                  R* grid_grad) {
  const auto item = grid_of<R, D>(p, grid, n);
  const auto here = item.place(point);
  grad += n * points_of(p);
  R sum[D] = {};
  STN_UNROLL
  for (int e = 0; e < 2 * D; ++e) {
    const auto there = item.neighbor(here, e / 2, e % 2 * 2 - 1);
    if (!item.contains(there, e / 2)) continue;
    R ours, theirs, slope[D];
    item.footprint(here, e, ours);
    item.footprint(there, e ^ 1, theirs);
    item.edge(here, e / 2, e % 2 * 2 - 1, slope);
    const R g = add_weighted(ours, read<R>(grad + point),
                             add_weighted(theirs, read<R>(grad + there.point), R(0)));
    STN_UNROLL
    for (int k = 0; k < D; ++k) sum[k] = add_weighted(slope[k], g, sum[k]);
  }
  STN_UNROLL
  for (int k = 0; k < D; ++k)
    write(grid_grad + (n * points_of(p) + point) * D + k, sum[k] * R(p.scale[k]));
}

// The two mipmap levels that one output point reads, and their weights in the blend. They depend on
// the point's footprint: the largest squared distance, in input pixels, between the positions that
// this point and a neighboring output point sample.
template <class R>
struct LevelBlend {
  bool blurred;     // whether anti-aliasing changes this point's value
  int lower;        // the finer of the two levels; level 0 is the original image
  R fraction[2];    // the weights of level `lower` and level `lower + 1`
  R per_footprint;  // the derivative of fraction[1] with respect to the footprint

  STN_INLINE LevelBlend(const MipParams& p, R footprint) {
    const R level = R(log2(larger(footprint, R(1)))) / 2, deepest = R(p.levels);
    blurred = level >= R(kLevelNoise);
    lower = blurred ? int(smaller(level, deepest - 1)) : 0;
    fraction[1] = smaller(level, deepest) - R(lower);
    fraction[0] = 1 - fraction[1];
    // The derivative of `level` is 1 / (2 ln 2) = 0.7213..., divided by `footprint`.
    per_footprint = level <= deepest ? R(0.72134752044448170) / footprint : 0;
  }
};

// The pixels and weights that one output point reads on each of its two mipmap levels.
template <class R, int D>
struct MipPoint : LevelBlend<R> {
  static constexpr int kTaps = 1 << D;

  struct Stencil {
    i64 offset[kTaps];
    // `slope` is the derivative of `weight` with respect to the point's coordinate in the grid.
    R weight[D][2], slope[D][2];
    // `fill_term` is the amount that the fill value (the constant outside the image) adds to the
    // sample. It is NaN if the coordinate is NaN.
    R fill_term, fill_slope[D];

    STN_INLINE void fetch(const R* plane, R (&value)[kTaps]) const {
      STN_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) value[tap] = read<R>(plane + offset[tap]);
    }
  };

  // The pixels and weights on the finer mipmap level (on[0]) and on the coarser level (on[1]).
  // on[0] is unused if the finer level is level 0, the original image, because the caller has
  // already sampled that image.
  Stencil on[2];

  template <class P>
  STN_INLINE MipPoint(const MipParams& p, i64 n, P point, const R* grid, const R* footprints)
      : LevelBlend<R>(
            p, read<R>(footprints + (p.grid_batch == 1 ? 0 : n) * (p.per_point ? points_of(p) : 1) +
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
      // Reflect padding mirrors about the centers of the image's outermost pixels. The coarser
      // levels have no pixel centers there, so the coordinate is reflected before it is scaled to a
      // level.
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
    stencil.fill_term = background(taps, R(p.fill), R(bit_cast<float>(0x7fc00000)));
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      const R chain = sign[a] * R(level.size[a]);
      stencil.fill_slope[a] = background_slope(taps, a, R(p.fill)) * chain;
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
            : m.lower == 0 ? add_weighted(m.fraction[0], read<R>(plain + at), R(0))
                           : 0;
    STN_UNROLL
    for (int k = 0; k < 2; ++k) {
      if (!m.blurred || m.lower + k == 0) continue;
      R value[1 << D];
      m.on[k].fetch(mipmap + plane_of(p, n, c), value);
      sum = add_weighted(
          m.fraction[k],
          interpolate<kValue>(value, m.on[k].weight, m.on[k].slope, m.on[k].fill_term), sum);
    }
    write(output + at, sum);
  }
}

// Computes the backward pass of blending two mipmap levels, for one output point. `grid_grad` and
// `footprint_grad` have an entry for every batch item and output point. This holds even if the
// batch items share one grid, or the points share one footprint.
template <class R, int D, class P>
STN_INLINE void blend_grad_at(const MipParams& p, i64 n, P point, const R* grad, const R* plain,
                              const R* mipmap, const R* grid, const R* footprints, R* plain_grad,
                              R* grid_grad, R* footprint_grad) {
  const MipPoint<R, D> m(p, n, point, grid, footprints);
  R along[D] = {}, blend_grad = 0;
  for (i64 c = 0; c < p.channels; ++c) {
    const i64 at = (n * p.channels + c) * points_of(p) + point;
    const R g = read<R>(grad + at);
    write(plain_grad + at, !m.blurred     ? g
                           : m.lower == 0 ? add_weighted(m.fraction[0], g, R(0))
                                          : 0);
    STN_UNROLL
    for (int k = 0; k < 2; ++k) {
      if (!m.blurred) continue;
      const auto& on = m.on[k];
      R value[1 << D], sampled = read<R>(plain + at);
      if (m.lower + k > 0) {
        on.fetch(mipmap + plane_of(p, n, c), value);
        sampled = interpolate<kValue>(value, on.weight, on.slope, on.fill_term);
        const R part = add_weighted(m.fraction[k], g, R(0));
        along[0] = add_weighted(
            m.fraction[k] != 0 ? interpolate<0>(value, on.weight, on.slope, on.fill_slope[0]) : 0,
            part, along[0]);
        along[1] = add_weighted(
            m.fraction[k] != 0 ? interpolate<1>(value, on.weight, on.slope, on.fill_slope[1]) : 0,
            part, along[1]);
        if constexpr (D == 3)
          along[2] = add_weighted(
              m.fraction[k] != 0 ? interpolate<2>(value, on.weight, on.slope, on.fill_slope[2]) : 0,
              part, along[2]);
      }
      if (m.fraction[k] != 0 || sampled - sampled == 0) blend_grad += (k ? g : -g) * sampled;
    }
  }
  const i64 at = n * points_of(p) + point;
  STN_UNROLL
  for (int a = 0; a < D; ++a) write(grid_grad + at * D + a, along[a]);
  write(footprint_grad + at, m.blurred ? add_weighted(m.per_footprint, blend_grad, R(0)) : 0);
}

// Scatters the gradient of one output point to the mipmap pixels that the point reads, in channels
// [first, end). For each such pixel, add(index, amount) is called to add to its gradient.
template <class R, int D, class P, class F>
STN_INLINE void scatter_at(const MipParams& p, i64 n, P point, i64 first, i64 end, const R* grad,
                           const R* grid, const R* footprints, F add) {
  const MipPoint<R, D> m(p, n, point, grid, footprints);
  for (i64 c = first; m.blurred && c < end; ++c) {
    const R g = read<R>(grad + (n * p.channels + c) * points_of(p) + point);
    STN_UNROLL
    for (int i = 0; i < 2 << D; ++i) {
      const int k = i >> D, tap = i % (1 << D);
      R weight = m.fraction[k];
      STN_UNROLL
      for (int a = 0; a < D; ++a) weight *= m.on[k].weight[a][tap >> a & 1];
      if (m.lower + k > 0 && weight != 0) add(plane_of(p, n, c) + m.on[k].offset[tap], weight * g);
    }
  }
}

}  // namespace stn
