// The elements that a thread treats alike. They share its index arithmetic, and their loads are in
// flight together.
//
//   kVector    how many
//   kAdjacent  whether they are neighbouring channels, moved as one vector. If not, they are at the
//              same place in successive planes, and it is the warp's accesses that are adjacent.
#pragma once

#include "cuda/elements.h"

namespace stn {

// The planes that one step of a thread's outermost index stands for.
STN_INLINE int planes_per_bundle() { return kAdjacent ? 1 : kVector; }

struct Bundle {
  I first;
  I step;   // from plane to plane
  I count;  // of the planes that are left, which may be fewer than kVector

  STN_INLINE void skip(I planes) {
    first += planes * step;
    count -= planes;
  }

  template <class T>
  STN_INLINE Values<T> load(In tensor, int dtype, I at) const {
    if (kAdjacent) return stn::load<T>(opaque(advance(tensor, dtype, first)), dtype, at, kVector);
    Values<T> values;
    STN_UNROLL
    for (int v = 0; v < kVector; ++v) {
      const In plane = opaque(advance(tensor, dtype, first + smaller<I>(v, count - 1) * step));
      values.at[v] = load_one<T>(plane, dtype, at);
    }
    return values;
  }

  template <class T>
  STN_INLINE void store(Out tensor, int dtype, const Values<T>& values) const {
    if (kAdjacent) return stn::store(tensor, dtype, first, kVector, values.at);
    STN_UNROLL
    for (int v = 0; v < kVector; ++v) {
      if (v < count) store_one(tensor, dtype, first + v * step, values.at[v]);
    }
  }
};

}  // namespace stn
