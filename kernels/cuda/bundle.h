// The elements that a thread treats alike. They share its index arithmetic, and their loads are in
// flight together.
//
//   kVector    how many
//   kAdjacent  whether they are neighboring channels, moved as one vector. If not, they are at the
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

  STN_INLINE In plane(In tensor, int dtype, int v) const {
    return opaque(advance(tensor, dtype, first + smaller<I>(v, count - 1) * step));
  }

  template <class T>
  STN_INLINE Values<T> load(In tensor, int dtype, I at) const {
    if (kAdjacent) return stn::load<T>(opaque(advance(tensor, dtype, first)), dtype, at, kVector);
    Values<T> values;
    STN_UNROLL
    for (int v = 0; v < kVector; ++v)
      values.at[v] = load_one<T>(plane(tensor, dtype, v), dtype, at);
    return values;
  }

  // `run` neighbors in each plane, with one access a plane. values[r] is the r-th of them all.
  template <class T>
  STN_INLINE void load_runs(In tensor, int dtype, I at, int run, Values<T>* values) const {
    if (run == 1) return void(values[0] = load<T>(tensor, dtype, at));
    STN_UNROLL
    for (int v = 0; v < kVector; ++v) {
      const Values<T> found = stn::load<T>(plane(tensor, dtype, v), dtype, at, run);
      STN_UNROLL
      for (int r = 0; r < run; ++r) values[r].at[v] = found.at[r];
    }
  }

  template <class T>
  STN_INLINE void store_runs(Out tensor, int dtype, int run, const Values<T>* values) const {
    if (run == 1) return store(tensor, dtype, values[0]);
    STN_UNROLL
    for (int v = 0; v < kVector; ++v) {
      Values<T> row;
      STN_UNROLL
      for (int r = 0; r < run; ++r) row.at[r] = values[r].at[v];
      if (v < count) stn::store(tensor, dtype, first + v * step, run, row.at);
    }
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
