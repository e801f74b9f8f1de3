// A bundle is a group of elements that one thread processes in the same way. The elements share the
// thread's index arithmetic, and their loads overlap in time.
//
//   kVector    the number of elements in a bundle
//   kAdjacent  whether the elements are channels that are adjacent in memory, so that one vector
//              access can move them. If not, they lie at the same position in successive channel
//              planes, and neighboring threads access neighboring addresses.
#pragma once

#include "cuda/elements.h"

namespace stn {

// Returns the number of planes (image channels) across which one thread's kVector elements are
// spread.
STN_INLINE int planes_per_bundle() { return kAdjacent ? 1 : kVector; }

struct Bundle {
  I first;  // the offset of the first of the elements that this thread processes together
  I step;   // the stride between planes (image channels)
  I count;  // the number of remaining planes, starting at `first`; may be less than kVector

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

  // Loads consecutive elements from each of kVector planes (image channels), with one memory access
  // per plane. `run` is the number of elements per plane. values[r].at[v] receives element r of
  // plane v.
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
