// How the sampler and affine_grid divide their output points among blocks and threads.
//
// A block processes one tile, which is a rectangle of points, for one batch item and one group of
// channels. Tiles are two-dimensional because, when the transform is a rotation, a square of points
// reads far fewer cache lines of the input than a row with the same number of points. The slices of
// a volume are treated as additional rows.
//
// The compile-time options:
//
//   kLanes   the number of neighboring threads that share one point, each taking some channels
//   kPoints  the number of points of a row that a thread processes at once. With several points,
//            the thread can wait for their memory loads at the same time.
#pragma once

#include "common/source.h"
#include "cuda/elements.h"

namespace stn {

constexpr int kMostPoints = 4;

struct Tiling {
  i64 blocks;
  // The number of tiles across the output, the number of tiles down the output, and the number of
  // channel groups. Dividing a block's index by the product of these three gives its batch item.
  Divisor across, down, groups;
  Divisor height;  // the number of rows in one slice of a volume
  i64 width_bits;  // a tile is kPoints * 2^width_bits points wide
  i64 rows;        // the number of rows per tile
  i64 channels;    // the number of channels per group
};

// One output point. If a thread's point would lie past the edge of the output, the thread gets a
// duplicate of the nearest point inside the output instead. It then loads and stores the same
// values as that point's own thread, so it needs no bounds check. Code that sums over points must
// skip the duplicates.
struct Point {
  I number;       // the point's index in memory order
  R position[D];  // in pixels from the output's center
  bool real;      // false for a duplicate past the edge
};

struct Tile {
  I item, group;
  I top, bottom, step;  // the block processes rows `top` to `bottom` - 1, `step` rows at a time
  I x, y;               // this thread's first column, and its row among those `step` rows
  int lane;             // this thread's index among the kLanes threads that process one point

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

  // Returns the i-th of this thread's kPoints points, while the block is processing the rows that
  // start at `row`.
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
