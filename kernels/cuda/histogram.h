// Shared code for the kernels that compute the smooth joint histogram and its gradient.
// The comment on HistogramParams in common/params.h defines this histogram.
#pragma once

#include "cuda/threads.h"

namespace stn {

// The position of a value among the bins, and the cubic B-spline weights of the four bins around
// it. A NaN is placed in the first four bins, with NaN weights.
struct BinPosition {
  int first;  // the index of the first of the four bins
  R t;        // the value's position between the second bin (t = 0) and the third (t = 1)

  STN_INLINE BinPosition(R value, i64 bins) {
    const R span = R(bins - 3), position = smaller(span, larger(R(0), value * span));
    first = int(smaller(larger(position, R(0)), span - 1));
    t = position - R(first);
  }

  STN_INLINE R weight(int k) const {
    const R u = k % 2 ? t : 1 - t;
    return k == 0 || k == 3 ? u * u * u * R(1. / 6) : (u / 2 - 1) * u * u + R(2. / 3);
  }

  // Returns the derivative of weight(k) with respect to t.
  STN_INLINE R slope(int k) const {
    const R u = k % 2 ? t : 1 - t;
    const R along_u = k == 0 || k == 3 ? u * u / 2 : (R(1.5) * u - 2) * u;
    return k % 2 ? along_u : -along_u;
  }
};

// Reads one value of sample n from `tensor`. `which` says which input `tensor` is, to select its
// strides: 0 for a, 1 for b and 2 for the weights.
STN_INLINE R value_at(const HistogramParams& p, int which, const R* tensor, i64 n, i64 point) {
  return read(tensor + n * p.stride[which][0] + point * p.stride[which][1]);
}

}  // namespace stn
