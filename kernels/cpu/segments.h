// A padded or flipped tensor as a stack of planes, each made of the same few rectangles.
#pragma once

#include <algorithm>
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

// The segments of outputs [begin, end), longest first: it brings in the cache lines for the rest.
inline void list_segments(const MapAxis& axis, int padding, i64 begin, i64 end,
                          std::vector<Segment>& list) {
  list.clear();
  for_each_segment(axis, padding, begin, end, [&](const Segment& s) { list.push_back(s); });
  const auto shorter = [](const Segment& a, const Segment& b) { return a.length < b.length; };
  std::iter_swap(list.begin(), std::max_element(list.begin(), list.end(), shorter));
}

// The tensor as planes of cells. An innermost axis that is copied whole makes up the cell, so that
// channels_last pixels move in one piece. `side` chooses the input's sizes or the output's.
struct Planes {
  i64 cell = 1;  // in elements
  MapAxis x, y{1, 1, 0, 0};
  const MapAxis* outer;
  int outer_rank;
  i64 MapAxis::* side;
  i64 count = 1;
  i64 band;  // rows that fit the first-level cache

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

  // Calls visit(a, index) for each outer axis of a plane.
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
