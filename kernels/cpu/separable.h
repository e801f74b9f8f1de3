// A symmetric filter along each axis in turn, with nothing written to memory between the passes.
//
// A kernel supplies rows, which it may compute on the spot, and receives filtered rows, which it
// may reduce on the spot. A row is filtered along x into a ring of rows, that ring along y into a
// ring of slices, and that ring along z. The image is cut into strips along y so that both rings
// stay in the cache. Each result is the same sum in the same order however the work is cut.
#pragma once

#include "cpu/memory.h"

#include "common/params.h"

namespace stn {

// One row along x of every channel. Each may be read and written in whole vectors.
template <class R>
struct Rows {
  i64 plane, z, y;
  i64 start;  // of the row in a dense plane
  R* data;
  i64 pitch;

  STN_INLINE Vec<R> get(int channel, i64 x) const {
    return load_raw<Vec<R>>(data + channel * pitch + x);
  }
  STN_INLINE void set(int channel, i64 x, Vec<R> value) const {
    store_raw(data + channel * pitch + x, value);
  }
};

template <class R>
class Separable {
 public:
  // The padding is kConstant, for zeros, kSymmetric or kCircular.
  static Separable gaussian(const i64 (&size)[3], const i64 (&radius)[3], const double (&sigma)[3],
                            i64 padding);
  // Sums over windows, with zeros outside.
  static Separable box(const i64 (&size)[3], const i64 (&radius)[3]);

  // Calls supply(Rows) to have rows filled, some of them twice, and receive(Rows) once for each.
  template <class Supply, class Receive>
  void run(i64 planes, int channels, Supply supply, Receive receive) const {
    sweep(planes, channels, Callback(&supply), Callback(&receive));
  }

 private:
  // Hides the kernel's type, so that the sweep is compiled once.
  struct Callback {
    template <class F>
    explicit Callback(F* f)
        : call([](void* f, const Rows<R>& rows) { (*static_cast<F*>(f))(rows); }), context(f) {}
    void operator()(const Rows<R>& rows) const { call(context, rows); }

    void (*call)(void*, const Rows<R>&);
    void* context;
  };
  class Worker;

  void sweep(i64 planes, int channels, Callback supply, Callback receive) const;

  i64 size_[3], radius_[3], padding_;
  Scratch<R> taps_[3];  // from the center outwards
};

}  // namespace stn
