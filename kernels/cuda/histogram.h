// What the smooth joint histogram and its gradient share. HistogramParams describes it.
#pragma once

#include "cuda/threads.h"

namespace stn {

// A value's place among the bins. NaN has the first place, and gives NaN shares.
struct Place {
  int first;  // of its four bins
  R t;        // how far it lies beyond the second

  STN_INLINE Place(R value, i64 bins) {
    const R span = R(bins - 3), position = smaller(span, larger(R(0), value * span));
    first = int(smaller(larger(position, R(0)), span - 1));
    t = position - R(first);
  }

  STN_INLINE R share(int k) const {
    const R u = k % 2 ? t : 1 - t;
    return k == 0 || k == 3 ? u * u * u * R(1. / 6) : (u / 2 - 1) * u * u + R(2. / 3);
  }

  STN_INLINE R slope(int k) const {
    const R u = k % 2 ? t : 1 - t;
    const R along_u = k == 0 || k == 3 ? u * u / 2 : (R(1.5) * u - 2) * u;
    return k % 2 ? along_u : -along_u;
  }
};

// Of a (0), b (1) or the weights (2).
STN_INLINE R value_at(const HistogramParams& p, int which, const R* tensor, i64 n, i64 point) {
  return read(tensor + n * p.stride[which][0] + point * p.stride[which][1]);
}

}  // namespace stn
