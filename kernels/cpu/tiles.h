// Cutting the output's points into tiles, and tiles into runs of one vector each.
//
// The sampler works a tile at a time, in stages that each fit the first-level cache: positions
// (here), coordinates (sources.h), taps and weights (stencil.h), and then every channel. Variants
// of one stage therefore don't multiply with those of another.
#pragma once

#include "cpu/lanes.h"

#include "common/source.h"

namespace stn {

template <class R>
constexpr int kTileRuns = 2048 / int(sizeof(R)) / kLanes<R>;

template <class R, int D>
struct Tile {
  using V = Vec<R>;
  int runs;
  i64 first[kTileRuns<R>];      // a run's first point, counting through the whole output
  int count[kTileRuns<R>];      // its number of points; the lanes past them hold anything
  V position[kTileRuns<R>][D];  // from the output's centre
  V point[kTileRuns<R>][D];     // pixel coordinates, where there is an image
};

// A narrow output is cut as one long row, so that no lane idles at a row's end. A wide one is cut
// into rectangles, so that a rotated tile still reads few cache lines.
template <class R, int D>
class Tiling {
 public:
  static constexpr int L = kLanes<R>;
  static constexpr i64 kPoints = i64(kTileRuns<R>) * L;
  static constexpr i64 kColumns = 64, kRows = kPoints / kColumns;

  Tiling(const SourceParams& p, bool rectangles)
      : width_(p.size[0]), height_(p.size[1]), rows_(p.size[1] * p.size[2]) {
    across_ =
        rectangles && width_ > 2 * kColumns && rows_ >= kRows ? ceil_div(width_, kColumns) : 0;
    for (int a = 0; a < D; ++a) centre_[a] = output_centre<R>(p, a);
  }

  i64 points() const { return width_ * rows_; }
  i64 tiles() const {
    return across_ ? across_ * ceil_div(rows_, kRows) : ceil_div(points(), kPoints);
  }

  void lay_out(i64 index, Tile<R, D>& tile) const {
    if (across_)
      lay_out_rectangle(index / across_ * kRows, index % across_ * kColumns, tile);
    else
      lay_out_strip(index * kPoints, tile);
  }

 private:
  using V = Vec<R>;

  void lay_out_rectangle(i64 top, i64 left, Tile<R, D>& tile) const {
    const i64 bottom = smaller(top + kRows, rows_), right = smaller(left + kColumns, width_);
    i64 y = top % height_, z = top / height_;
    int r = 0;
    for (i64 row = top; row < bottom; ++row) {
      V x = lane_numbers<V>() + (R(left) - centre_[0]);
      for (i64 column = left; column < right; column += L, x += R(L), ++r) {
        tile.first[r] = row * width_ + column;
        tile.count[r] = int(smaller<i64>(L, right - column));
        tile.position[r][0] = x;
        tile.position[r][1] = splat<V>(R(y) - centre_[1]);
        if constexpr (D == 3) tile.position[r][2] = splat<V>(R(z) - centre_[2]);
      }
      if (++y == height_) y = 0, ++z;
    }
    tile.runs = r;
  }

  // The lanes count on like an odometer, L points a step.
  void lay_out_strip(i64 begin, Tile<R, D>& tile) const {
    const i64 end = smaller(begin + kPoints, points());
    const R width = R(width_), height = R(height_);
    const auto carry = [](V& digit, R base) STN_LAMBDA {
      const V over = round_down((digit + R(0.5)) / base);
      digit -= over * base;
      return over;
    };
    V x = lane_numbers<V>() + R(begin % width_), z{};
    V y = carry(x, width) + R(begin / width_ % height_);
    if constexpr (D == 3) z = carry(y, height) + R(begin / width_ / height_);
    const R step_x = R(L % width_), step_y = R(L / width_ % height_),
            step_z = R(L / width_ / height_);
    int r = 0;
    for (i64 first = begin; first < end; first += L, ++r) {
      tile.first[r] = first;
      tile.count[r] = int(smaller<i64>(L, end - first));
      tile.position[r][0] = x - centre_[0];
      tile.position[r][1] = y - centre_[1];
      y += x < width - step_x ? splat<V>(step_y) : splat<V>(step_y + 1);
      x = x < width - step_x ? x + step_x : x + (step_x - width);
      if constexpr (D == 3) {
        tile.position[r][2] = z - centre_[2];
        z += y < height ? splat<V>(step_z) : splat<V>(step_z + 1);
        y = y < height ? y : y - height;
      }
    }
    tile.runs = r;
  }

  i64 width_, height_, rows_;
  i64 across_;  // rectangles side by side, or 0 for strips
  R centre_[D];
};

// Calls body(R{}, integral_constant<D>) for the precision and rank that the parameters ask for.
template <class F>
STN_INLINE void with_precision_and_rank(const SourceParams& p, F body) {
  const auto with_rank = [&](auto real) {
    if (p.ndim == 2)
      body(real, std::integral_constant<int, 2>{});
    else
      body(real, std::integral_constant<int, 3>{});
  };
  if (p.use_double)
    with_rank(double{});
  else
    with_rank(float{});
}

}  // namespace stn
