// A padded or flipped tensor as rows, which all follow the same few segments.
#pragma once

#include <vector>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/threads.h"

#include "common/index_map.h"

namespace stn {

// Consecutive outputs whose inputs are `step` (1, 0 or -1) apart. `in` is -1 for the constant.
struct Segment {
  i64 out, in, step, length;
};

// Calls visit(segment) to cover outputs [begin, end) of an axis.
template <class F>
void for_each_segment(const MapAxis& axis, int padding, i64 begin, i64 end, F visit) {
  for (i64 o = begin; o < end;) {
    const i64 i = o - axis.before, in = input_of(axis, padding, o);
    Segment segment{o, in, 0, i < 0 ? -i : end - o};
    if (i == in && in >= 0) {
      segment = {o, in, 1, axis.in - in};
    } else if (padding >= kReflect && axis.in == 1) {
      segment.length = end - o;
    } else if (padding >= kReflect) {
      const i64 period = period_of(padding, axis.in), phase = modulo(i, period);
      segment =
          phase < axis.in ? Segment{o, in, 1, axis.in - phase} : Segment{o, in, -1, period - phase};
    }
    segment.length = smaller(segment.length, end - o);
    visit(segment);
    o += segment.length;
  }
}

// The tensor as rows of cells. An innermost axis that is copied whole makes up the cell, so that
// channels_last pixels move in one piece.
struct Rows {
  int axis = 0;  // along the rows; those above it count them
  i64 cell = 1;  // in elements
  i64 count = 1;

  Rows(const RemapParams& p, i64 MapAxis::* side) {
    const MapAxis& inner = p.axis[0];
    if (p.rank > 1 && inner.in == inner.out && inner.before == 0 && inner.stride == 1 &&
        inner.in <= 1024) {
      axis = 1;
      cell = inner.in;
    }
    for (int a = axis + 1; a < p.rank; ++a) count *= p.axis[a].*side;
  }

  void locate(const RemapParams& p, i64 MapAxis::* side, i64 row, i64* index) const {
    for (int a = axis + 1; a < p.rank; ++a) {
      index[a] = row % (p.axis[a].*side);
      row /= p.axis[a].*side;
    }
  }

  // Returns the outermost axis that changed.
  STN_INLINE int advance(const RemapParams& p, i64 MapAxis::* side, i64* index) const {
    int a = axis + 1;
    for (; a < p.rank && ++index[a] == p.axis[a].*side; ++a) index[a] = 0;
    return smaller(a, int(p.rank) - 1);
  }
};

}  // namespace stn
