// Applies a symmetric filter along each axis in turn, without storing a full image between the
// passes.
//
// The calling kernel supplies the input rows, and may compute them on demand. It receives the
// filtered rows one by one, so it does not have to store them. Each input row is filtered along x,
// and the result goes into a ring buffer of rows. Those rows are filtered along y, and the result
// goes into a ring buffer of 2D slices. Finally, the slices are filtered along z. The image is
// divided into strips along y, so that both ring buffers stay in the cache. The order of the
// additions in each output value does not depend on how the work is divided.
#pragma once

#include "cpu/memory.h"

#include "common/params.h"

namespace stn {

// A buffer that holds one row (along x) for each channel, all from the same (z, y) position. Each
// row is padded at its end, so that it can be read and written in whole SIMD vectors.
template <class R>
struct Rows {
  i64 plane, z, y;
  i64 start;  // the offset of the row within one contiguous image channel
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
  // Returns a Gaussian filter. `padding` must be kConstant (zeros), kSymmetric or kCircular.
  static Separable gaussian(const i64 (&size)[3], const i64 (&radius)[3], const double (&sigma)[3],
                            i64 padding);
  // Returns a filter that sums over a box-shaped window, with zero padding.
  static Separable box(const i64 (&size)[3], const i64 (&radius)[3]);

  // Limits the output to the slices in [begin, end). The input is read up to one radius further.
  Separable& only_slices(i64 begin, i64 end) {
    first_slice_ = begin;
    end_slice_ = end;
    return *this;
  }

  // Runs the filter. It calls supply(rows) to fill each input row, and may request a row more than
  // once. It calls receive(rows) exactly once for each filtered row.
  template <class Supply, class Receive>
  void run(i64 planes, int channels, Supply supply, Receive receive) const {
    sweep(planes, channels, Callback(&supply), Callback(&receive));
  }

 private:
  // A type-erased reference to a callback, so that `sweep` is compiled once for all callers.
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
  i64 first_slice_ = 0, end_slice_ = std::numeric_limits<i64>::max();
  Scratch<R> taps_[3];  // the filter weights of each axis, from the center outward
};

}  // namespace stn
