// Describes a padded or flipped tensor as a stack of 2D planes. All planes are divided in the same
// way into a few rectangular regions, such as the interior, the edges and the corners. Each region
// is either copied from the input or filled with the padding value.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/threads.h"

#include "common/index_map.h"

namespace stn {

// A range of consecutive outputs along one axis. Output `out + i` reads input `in + i * step`,
// where `step` is 1, 0 or -1. `in` is -1 if the outputs are constant padding.
struct Segment {
  i64 out, in, step, length;
};

// Divides outputs [begin, end) of an axis into segments, and calls visit(segment) for each. Within
// a segment, the input index changes by a constant step.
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

// Divides the output indices [begin, end) of an axis into segments, and stores them in `list`. A
// segment is a range of outputs over which the input index changes by a constant step. The longest
// segment is put first, because processing it loads the cache lines that the shorter ones need.
inline void list_segments(const MapAxis& axis, int padding, i64 begin, i64 end,
                          std::vector<Segment>& list) {
  list.clear();
  for_each_segment(axis, padding, begin, end, [&](const Segment& s) { list.push_back(s); });
  const auto shorter = [](const Segment& a, const Segment& b) { return a.length < b.length; };
  std::iter_swap(list.begin(), std::max_element(list.begin(), list.end(), shorter));
}

// A view of a tensor as a stack of 2D planes, each of which is a grid of cells. A cell is normally
// one element. If the innermost axis is short, contiguous, and neither padded nor flipped, that
// whole axis is one cell instead. All channels of a channels_last pixel are then copied together.
// `side` says whether the view has the input's shape or the output's shape.
struct Planes {
  i64 cell = 1;  // the number of elements in a cell
  MapAxis x, y{1, 1, 0, 0};
  const MapAxis* outer;
  int outer_rank;
  i64 MapAxis::* side;
  i64 count = 1;
  i64 band;  // the number of rows that fit in the L1 cache

  Planes(const RemapParams& p, i64 MapAxis::* which) : side(which) {
    const MapAxis *axis = p.axis, *end = p.axis + p.rank;
    if (p.rank > 1 && axis->in == axis->out && axis->before == 0 && axis->stride == 1 &&
        axis->in <= 1024) {
      cell = axis++->in;
    }
    x = *axis++;
    if (axis < end) y = *axis++;
    outer = axis;
    outer_rank = int(end - axis);
    for (; axis < end; ++axis) count *= axis->*side;
    band = larger<i64>(1, 16384 / (x.*side * cell * p.element_bytes));
  }

  // The tensor is a stack of 2D planes, and its outer axes are those that are not part of a plane.
  // This function converts the flat index `plane` to one index per outer axis, and calls
  // visit(a, index) for each outer axis a.
  template <class F>
  STN_INLINE void locate(i64 plane, F visit) const {
    for (int a = 0; a < outer_rank; ++a) {
      const i64 size = outer[a].*side;
      visit(a, a + 1 == outer_rank ? plane : plane % size);
      if (a + 1 < outer_rank) plane /= size;
    }
  }
};

}  // namespace stn
