// Divides the sampler's output points into tiles, and each tile into runs. A run is a group of
// consecutive points that fits in one SIMD vector. A tile has up to 512 points in float32.
//
// The sampler processes one tile at a time, in stages whose data fits in the L1 cache: output
// positions (this file), input coordinates (sources.h), taps and weights (stencil.h), and then the
// interpolation of each channel. Because the stages are separate, each template instantiation of a
// stage is compiled once, instead of once for every combination with the other stages.
#pragma once

#include "cpu/lanes.h"

#include "common/source.h"

namespace stn {

template <class R>
constexpr int kTileRuns = 2048 / int(sizeof(R)) / kLanes<R>;

template <class R, int D>
struct Tile {
  using V = Vec<R>;
  // The number of runs in this tile. A run is a group of consecutive output points that fits in one
  // SIMD vector. The number is 0 for a tile that lies outside the output.
  int runs;
  // The flat output index of the next tile's first point, minus that of this tile's first point.
  i64 ahead;
  // This tile's index divided by the total number of tiles.
  float progress;
  // The flat index of each run's first point in the output.
  i64 first[kTileRuns<R>];
  // The number of points in each run. If a run does not fill its SIMD vector, the unused lanes of
  // `position` and `point` hold arbitrary values.
  int count[kTileRuns<R>];
  // The output position of each point, measured from the output's center.
  V position[kTileRuns<R>][D];
  // The pixel coordinates of each point in the input image, for operators that read an image.
  V point[kTileRuns<R>][D];

  // The base address for prefetching the next tile's grid entries, or null if the grid is not
  // contiguous. Prefetches are cheap only if they overlap with arithmetic, and the loop that loads
  // the grid does too little of it. So that loop only saves the address here, and a later loop
  // calls prefetch_entries.
  const char* next_entries = nullptr;
  i64 entry_bytes;

  STN_INLINE void prefetch_entries(int r) const {
    if (!next_entries) return;
    STN_UNROLL
    for (int i = 0; i < D * int(sizeof(V)); i += 64)
      __builtin_prefetch(next_entries + first[r] * entry_bytes + i, 0, 2);
  }
};

// A rectangular region of the output.
struct Box {
  i64 begin[3], end[3];
};

// Returns whether the output should be processed in rectangular blocks (boxes), instead of ranges
// of consecutive points. Boxes improve cache use, but can leave SIMD lanes unused at the end of
// each row. The cache matters more in 3D, so up to a fifth of the lanes may stay unused there.
inline bool has_boxes(const SourceParams& p) {
  if (p.ndim == 2) return p.size[0] > 64 && p.size[1] >= 8;
  const i64 lanes = ceil_div<i64>(p.size[0], kLanes<float>) * kLanes<float>;
  return 4 * lanes <= 5 * p.size[0] && p.size[1] >= 2 && p.size[2] >= 4;
}

// The division of the output into tiles, which are groups of points that are processed together.
//
// A narrow output is treated as one long row, so that no vector lanes are wasted at the end of each
// row. In a wide output, each tile is a rectangle (a box), so that it reads few cache lines of the
// input even under a rotation. A patch is a block of neighboring boxes that read from the same copy
// of an input region (see image_window.h). If the constructor's argument `patches` is true, the
// boxes of each patch are numbered consecutively.
template <class R, int D>
class Tiling {
 public:
  using V = Vec<R>;
  static constexpr int L = kLanes<R>;
  static constexpr i64 kPoints = i64(kTileRuns<R>) * L;
  static constexpr i64 kBox[3] = {D == 2 ? 32 : 16, D == 2 ? kPoints / 32 : 4,
                                  D == 2 ? 1 : kPoints / 64};

  Tiling(const SourceParams& p, bool boxes, bool patches = false)
      : width_(p.size[0]), height_(p.size[1]), depth_(p.size[2]), boxes_(boxes && has_boxes(p)) {
    for (int a = 0; a < 3; ++a) {
      const i64 side = D == 2 ? 64 : 16, count = ceil_div(p.size[a], kBox[a]);
      patches_[a] = patches ? ceil_div(count, side / kBox[a]) : 1;
      per_patch_[a] = ceil_div(count, patches_[a]);
    }
    per_tile_ = 1 / float(tiles());
    for (int a = 0; a < D; ++a) center_[a] = output_center<R>(p, a);
  }

  i64 points() const { return width_ * height_ * depth_; }
  i64 tiles() const {
    return boxes_ ? volume(patches_) * volume(per_patch_) : ceil_div(points(), kPoints);
  }

  Box whole_box() const { return {{0, 0, 0}, {width_, height_, depth_}}; }

  Box patch_box(i64 patch) const {
    Box box = whole_box();
    for (int a = 0; a < D; patch /= patches_[a++]) {
      box.begin[a] = patch % patches_[a] * per_patch_[a] * kBox[a];
      box.end[a] = smaller(box.end[a], box.begin[a] + per_patch_[a] * kBox[a]);
    }
    return box;
  }

  // Fills `tile` with the flat indices and the coordinates of the output points in tile number
  // `index`. If `positions` is false, the coordinates are skipped. They are not needed for
  // sampling with a grid that holds absolute coordinates.
  void lay_out(i64 index, Tile<R, D>& tile, bool positions = true) const {
    if (!positions) return walk(index, tile, [](int, const V(&)[D]) STN_LAMBDA {});
    walk(index, tile, [&](int r, const V(&position)[D]) STN_LAMBDA {
      STN_UNROLL
      for (int a = 0; a < D; ++a) tile.position[r][a] = position[a];
    });
  }

  // Fills `tile` with the flat indices of the output points in tile number `index`. The points'
  // coordinates are not stored, but passed to body(r, position). `body` is called once for each
  // SIMD vector of points, and r is the index of that vector within the tile.
  template <class F>
  STN_INLINE void walk(i64 index, Tile<R, D>& tile, F body) const {
    if (boxes_) return walk_box(place_box(index, tile), tile, body);
    tile.progress = float(index) * per_tile_;
    walk_strip(index * kPoints, tile, body);
  }

  i64 patch_of(i64 index) const { return boxes_ ? index / volume(per_patch_) : 0; }

 private:
  static i64 volume(const i64 (&size)[3]) { return size[0] * size[1] * size[2]; }

  Box place_box(i64 index, Tile<R, D>& tile) const {
    tile.progress = float(index) * per_tile_;
    const Box patch = patch_box(patch_of(index));
    Box box = whole_box();
    for (int a = 0; a < D; index /= per_patch_[a++]) {
      box.begin[a] = patch.begin[a] + index % per_patch_[a] * kBox[a];
      box.end[a] = smaller(box.end[a], box.begin[a] + kBox[a]);
    }
    const i64 left = box.begin[0];
    tile.ahead =
        left + kBox[0] < patch.end[0] ? kBox[0] : kBox[1] * width_ - (left - patch.begin[0]);
    return box;
  }

  template <class F>
  STN_INLINE void walk_box(const Box box, Tile<R, D>& tile, F body) const {
    const i64 width = width_, columns = box.end[0] - box.begin[0];
    const V first_x = lane_numbers<V>() + (R(box.begin[0]) - center_[0]);
    int r = 0;
    for (i64 slice = box.begin[2]; slice < box.end[2]; ++slice) {
      V position[D];
      position[D - 1] = splat<V>(R(slice) - center_[D - 1]);
      position[1] = splat<V>(R(box.begin[1]) - center_[1]);
      i64 start = (slice * height_ + box.begin[1]) * width + box.begin[0];
      for (i64 row = box.begin[1]; row < box.end[1]; ++row, start += width, position[1] += R(1)) {
        position[0] = first_x;
        for (i64 column = 0; column < columns; column += L, position[0] += R(L), ++r) {
          tile.first[r] = start + column;
          tile.count[r] = int(smaller<i64>(L, columns - column));
          body(r, position);
        }
      }
    }
    tile.runs = r;
  }

  template <class F>
  STN_INLINE void walk_strip(i64 begin, Tile<R, D>& tile, F body) const {
    const i64 end = smaller(begin + kPoints, points());
    const int runs = int(ceil_div<i64>(end - begin, L));
    // Returns value / base, rounded down, and replaces `value` with the remainder. The result is
    // exact, because the Python caller selects float64 computation when a size exceeds 2^21.
    const auto divmod = [](V& value, R base, R inverse) STN_LAMBDA {
      const V quotient = round_down(mul_add(value, splat<V>(inverse), splat<V>(inverse / 2)));
      value = mul_add(quotient, splat<V>(-base), value);
      return quotient;
    };
    const i64 row = begin / width_, slice = D == 3 ? row / height_ : 0;
    const R width = R(width_), height = R(height_), per_row = 1 / width, per_slice = 1 / height;
    const R top = R(row - slice * height_), front = R(slice) - center_[D - 1];
    const R center_x = center_[0], center_y = center_[1];
    V along = lane_numbers<V>() + R(begin - row * width_);
    for (int r = 0; r < runs; ++r, along += R(L)) {
      tile.first[r] = begin + r * L;
      tile.count[r] = L;
      V x = along, y = divmod(x, width, per_row), position[D];
      if constexpr (D == 3) {
        y += top;
        position[2] = divmod(y, height, per_slice) + front;
      }
      position[0] = x - center_x;
      position[1] = y - (D == 3 ? center_y : center_y - top);
      body(r, position);
    }
    tile.count[runs - 1] = int(end - tile.first[runs - 1]);
    tile.runs = runs;
    tile.ahead = kPoints;
  }

  i64 width_, height_, depth_;
  bool boxes_;
  // Along each axis: the number of patches (blocks of tiles), and the number of tiles per patch.
  i64 patches_[3], per_patch_[3];
  float per_tile_;
  R center_[D];
};

// Calls body(R{}, integral_constant<int, D>{}), where R is float or double and D is `ndim`.
template <class F>
STN_INLINE void with_precision_and_rank(bool use_double, i64 ndim, F body) {
  const auto with_rank = [&](auto real) {
    if (ndim == 2)
      body(real, std::integral_constant<int, 2>{});
    else
      body(real, std::integral_constant<int, 3>{});
  };
  if (use_double)
    with_rank(double{});
  else
    with_rank(float{});
}

template <class F>
STN_INLINE void with_precision_and_rank(const SourceParams& p, F body) {
  with_precision_and_rank(p.use_double, p.ndim, body);
}

}  // namespace stn
