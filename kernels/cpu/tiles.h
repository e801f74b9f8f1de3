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
  i64 ahead;                    // from its points to those of the next tile
  float progress;               // the share of the tiles that come before it
  i64 first[kTileRuns<R>];      // a run's first point, counting through the whole output
  int count[kTileRuns<R>];      // its number of points; the lanes past them hold anything
  V position[kTileRuns<R>][D];  // from the output's centre
  V point[kTileRuns<R>][D];     // pixel coordinates, where there is an image

  // Where a dense grid holds the next tile's entries. A later stage asks for them, because it has
  // arithmetic to hide the wait behind, and loading the grid has none.
  const char* next_entries = nullptr;
  i64 entry_bytes;

  STN_INLINE void prefetch_entries(int r) const {
    if (!next_entries) return;
    STN_UNROLL
    for (int i = 0; i < D * int(sizeof(V)); i += 64)
      __builtin_prefetch(next_entries + first[r] * entry_bytes + i, 0, 2);
  }
};

// A narrow output is cut as one long row, so that no lane idles at a row's end. A wide one is cut
// into boxes, so that a rotated tile still reads few cache lines.
template <class R, int D>
class Tiling {
 public:
  static constexpr int L = kLanes<R>;
  static constexpr i64 kPoints = i64(kTileRuns<R>) * L;
  static constexpr i64 kBox[3] = {D == 2 ? 32 : 16, D == 2 ? kPoints / 32 : 4,
                                  D == 2 ? 1 : kPoints / 64};

  Tiling(const SourceParams& p, bool boxes)
      : width_(p.size[0]), height_(p.size[1]), depth_(p.size[2]) {
    boxes_ = boxes && width_ > 64 && 2 * height_ >= kBox[1] && 2 * depth_ >= kBox[2];
    across_ = ceil_div(width_, kBox[0]);
    down_ = ceil_div(height_, kBox[1]);
    per_tile_ = 1 / float(tiles());
    for (int a = 0; a < D; ++a) centre_[a] = output_centre<R>(p, a);
  }

  i64 points() const { return width_ * height_ * depth_; }
  i64 tiles() const {
    return boxes_ ? across_ * down_ * ceil_div(depth_, kBox[2]) : ceil_div(points(), kPoints);
  }

  // A grid needs no positions.
  void lay_out(i64 index, Tile<R, D>& tile, bool positions = true) const {
    tile.progress = float(index) * per_tile_;
    if (!boxes_) return lay_out_strip(index * kPoints, tile, positions);
    const i64 row = index / across_, layer = row / down_;
    const i64 left = (index - row * across_) * kBox[0], top = (row - layer * down_) * kBox[1];
    tile.ahead = left + kBox[0] < width_ ? kBox[0] : kBox[1] * width_ - left;
    lay_out_box(left, top, layer * kBox[2], tile);
  }

 private:
  using V = Vec<R>;

  void lay_out_box(i64 left, i64 top, i64 front, Tile<R, D>& tile) const {
    const i64 width = width_, right = smaller(left + kBox[0], width);
    const i64 bottom = smaller(top + kBox[1], height_), back = smaller(front + kBox[2], depth_);
    const V first_x = lane_numbers<V>() + (R(left) - centre_[0]);
    int r = 0;
    for (i64 slice = front; slice < back; ++slice) {
      V y = splat<V>(R(top) - centre_[1]);
      const V z = splat<V>(R(slice) - centre_[D - 1]);
      for (i64 row = top, start = (slice * height_ + top) * width; row < bottom;
           ++row, start += width, y += R(1)) {
        V x = first_x;
        for (i64 column = left; column < right; column += L, x += R(L), ++r) {
          tile.first[r] = start + column;
          tile.count[r] = int(smaller<i64>(L, right - column));
          tile.position[r][0] = x;
          tile.position[r][1] = y;
          if constexpr (D == 3) tile.position[r][2] = z;
        }
      }
    }
    tile.runs = r;
  }

  void lay_out_strip(i64 begin, Tile<R, D>& tile, bool positions) const {
    const i64 end = smaller(begin + kPoints, points());
    const int runs = int(ceil_div<i64>(end - begin, L));
    for (int r = 0; r < runs; ++r) {
      tile.first[r] = begin + r * L;
      tile.count[r] = L;
    }
    tile.count[runs - 1] = int(end - tile.first[runs - 1]);
    tile.runs = runs;
    tile.ahead = kPoints;
    if (!positions) return;

    // Exact, because Python asks for double when a size passes 2^21.
    const auto carry = [](V& digit, R base, R inverse) STN_LAMBDA {
      const V over = round_down((digit + R(0.5)) * inverse);
      digit = mul_add(over, splat<V>(-base), digit);
      return over;
    };
    const i64 row = begin / width_, slice = D == 3 ? row / height_ : 0;
    const R width = R(width_), height = R(height_), per_row = 1 / width, per_slice = 1 / height;
    const R top = R(row - slice * height_), front = R(slice) - centre_[D - 1];
    const R centre_x = centre_[0], centre_y = centre_[1];
    V along = lane_numbers<V>() + R(begin - row * width_);
    for (int r = 0; r < runs; ++r, along += R(L)) {
      V x = along, y = carry(x, width, per_row) + top;
      if constexpr (D == 3) tile.position[r][2] = carry(y, height, per_slice) + front;
      tile.position[r][0] = x - centre_x;
      tile.position[r][1] = y - centre_y;
    }
  }

  i64 width_, height_, depth_;
  bool boxes_;
  i64 across_, down_;  // counts of boxes
  float per_tile_;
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
