// How the sampler and affine_grid share out their points.
//
// A block takes one tile of one item, and a group of its channels. Tiles are two-dimensional
// because a rotated square reads far fewer cache lines than a rotated row. A volume's slices
// count as further rows.
//
//   kLanes   neighboring threads that share a point and divide its channels
//   kPoints  points of a row that a thread has in hand at once, to keep more loads in flight
#pragma once

#include "common/source.h"
#include "cuda/elements.h"

namespace stn {

constexpr int kMostPoints = 4;

struct Tiling {
  i64 blocks;
  Divisor across, down, groups;  // the digits of a block's number; what is left is its item
  Divisor height;                // of a slice
  i64 width_bits;                // log2 of the points that a block's threads cover along a row
  i64 rows;                      // of a tile
  i64 channels;                  // of a group
};

// A point past the edge stands in for the nearest real one. It loads and stores the same values as
// that, so neither needs a branch, and only sums must leave it out.
struct Point {
  I number;       // in memory order
  R position[D];  // in pixels from the output's center
  bool real;
};

struct Tile {
  I item, group;
  I top, bottom, step;  // the block moves down its rows together, `step` at a time
  I x, y;               // this thread's first column, and its row within a step
  int lane;

  STN_INLINE Tile(const SourceParams& p, const Tiling& t) : p_(p), t_(t) {
    const int bits = int(t.width_bits), slot = threadIdx.x / kLanes;
    item = block_number();
    x = (take_digit(item, t.across) * kPoints << bits) + (slot & ((1 << bits) - 1));
    top = take_digit(item, t.down) * I(t.rows);
    group = take_digit(item, t.groups);
    bottom = smaller(top + I(t.rows), I(p.size[1]) * I(p.size[2]));
    step = blockDim.x / kLanes >> bits;
    y = slot >> bits;
    lane = threadIdx.x % kLanes;
  }

  // This thread's i-th point in the step that starts at `row`.
  STN_INLINE Point point(I row, int i) const {
    const I width = I(p_.size[0]), column = x + (I(i) << int(t_.width_bits));
    I index[3] = {smaller(column, width - 1), smaller(row + y, bottom - 1)};
    Point point;
    point.number = index[1] * width + index[0];
    point.real = column < width && row + y < bottom;
    if (D == 3) {
      index[2] = index[1];
      index[1] = take_digit(index[2], t_.height);
    }
    STN_UNROLL
    for (int a = 0; a < D; ++a) point.position[a] = R(index[a]) - output_center<R>(p_, a);
    return point;
  }

 private:
  const SourceParams& p_;
  const Tiling& t_;
};

}  // namespace stn
