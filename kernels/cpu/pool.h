// Code shared by the pooling kernels. The first two files below handle windows of any size. The
// other two are fast paths for special cases:
//
//   pool_rows.cpp      contiguous tensors, and channels_last tensors with few channels; a vector
//                      holds consecutive elements of a row
//   pool_channels.cpp  channels_last tensors, int64 tensors and very large planes; a vector holds
//                      channels of one pixel
//   pool_halve.cpp     windows of size 2 or 2x2 with stride 2 (by far the most common case), in
//                      either layout
//   pool_global.cpp    averages over a whole plane, or over long windows of a 1D input
//
// In a contiguous tensor, a plane is one channel of one image. In a channels_last tensor, a plane
// is one whole image. A position is a pixel's flat index within its plane. A span is a range of
// indices along one axis.
#pragma once

#include <vector>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/threads.h"

#include "common/window.h"

namespace stn {

#define STN_POOL_KERNELS                                                        \
  void max_pool(const PoolParams& p, In input, Out output, Out indices);        \
  void max_pool_grad(const PoolParams& p, In grad, In indices, Out input_grad); \
  void avg_pool(const PoolParams& p, In input, Out output);                     \
  void avg_pool_grad(const PoolParams& p, In grad, Out input_grad);

namespace halve {
STN_POOL_KERNELS
}
namespace rows {
STN_POOL_KERNELS
}
namespace channels {
STN_POOL_KERNELS
}

namespace global {
void avg_pool(const PoolParams& p, In input, Out output);
void avg_pool_grad(const PoolParams& p, In grad, Out input_grad);
}  // namespace global

inline i64 in_plane(const PoolParams& p) { return p.axis[0].in * p.axis[1].in * p.axis[2].in; }
inline i64 out_plane(const PoolParams& p) { return p.axis[0].out * p.axis[1].out * p.axis[2].out; }

// Returns whether one input image has too many pixels for a 32-bit signed index.
inline bool has_huge_planes(const PoolParams& p) {
  return in_plane(p) >= std::numeric_limits<i32>::max();
}

inline int pool_threads(const PoolParams& p) {
  return threads_for(double(p.planes * p.channels) * (0.3 * in_plane(p) + 0.5 * out_plane(p)));
}

// Calls body(Tag<T>{}), where T is the C++ type of `dtype`, which may be integer or floating point.
template <class F>
STN_INLINE void with_any_dtype(i64 dtype, F body) {
  switch (dtype) {
    case kUInt8:
      return body(Tag<u8>{});
    case kInt8:
      return body(Tag<i8>{});
    case kInt16:
      return body(Tag<i16>{});
    case kInt32:
      return body(Tag<i32>{});
    case kInt64:
      return body(Tag<i64>{});
    default:
      return with_float(dtype, body);
  }
}

// Calls body(Tag<T>{}) for a dtype that average pooling supports: int64 or floating point.
template <class F>
STN_INLINE void with_averageable(i64 dtype, F body) {
  if (dtype == kInt64)
    body(Tag<i64>{});
  else
    with_float(dtype, body);
}

// `wrapping_add` computes a + b, and `quotient` computes a / b. On overflow, integers wrap around
// instead of causing undefined behavior or a hardware exception.
template <class V>
STN_INLINE V wrapping_add(V a, V b) {
  using Unsigned = Vec<std::make_unsigned_t<Index<Lane<V>>>>;
  if constexpr (std::is_integral_v<Lane<V>>)
    return V(Unsigned(a) + Unsigned(b));
  else
    return a + b;
}
template <class V>
STN_INLINE V quotient(V a, V b) {
  if constexpr (std::is_integral_v<Lane<V>>) {
    return b == -1 ? V(-Vec<u64>(a)) : a / (b == -1 ? splat<V>(1) : b);
  } else {
    return a / b;
  }
}

// Returns the lowest value of T (minus infinity for floats), which is the result of max pooling
// over an empty window.
template <class T, class R>
constexpr R lowest() {
  if constexpr (std::is_integral_v<T>)
    return std::numeric_limits<T>::min();
  else
    return -std::numeric_limits<R>::infinity();
}

// Reads and writes the tensor of argmax indices, whose integer type (2, 4 or 8 bytes) is known only
// at run time.
struct Indices {
  char* data;
  i64 bytes;

  Indices(const PoolParams& p, In indices)
      : data(static_cast<char*>(const_cast<Out>(indices))), bytes(p.index_bytes) {}

  template <class V>
  STN_INLINE void put(i64 at, V index, i64 count) const {
    if (bytes == 2) {
      store(reinterpret_cast<i16*>(data) + at, index, count);
    } else if (bytes == 4) {
      store(reinterpret_cast<i32*>(data) + at, index, count);
    } else if constexpr (sizeof(Lane<V>) == 8 || kWidth<V> == 1) {
      store(reinterpret_cast<i64*>(data) + at, index, count);
    } else {
      constexpr int half = kWidth<V> / 2;
      i64* to = reinterpret_cast<i64*>(data) + at;
      store_raw(to, Vec<i64>(shuffle<Zip<0>>(index, index >> 31)), count);
      store_raw(to + half, Vec<i64>(shuffle<Zip<1>>(index, index >> 31)), count - half);
    }
  }

  template <class I>
  STN_INLINE Vec<I> get(i64 at, i64 count) const {
    if (bytes == 2) return load<I>(reinterpret_cast<const i16*>(data) + at, count);
    if (bytes == 4) return load<I>(reinterpret_cast<const i32*>(data) + at, count);
    const i64* from = reinterpret_cast<const i64*>(data) + at;
    if constexpr (sizeof(I) == 8 || kLanes<I> == 1) {
      return load<I>(from, count);
    } else {
      constexpr int half = kLanes<I> / 2;
      return shuffle<EverySecond<0>>(Vec<I>(load<i64>(from, count)),
                                     Vec<I>(load<i64>(from + half, count - half)));
    }
  }
};

// The index ranges (spans) of the pooling windows along one axis, and the divisors for average
// pooling. Computing them needs slow integer divisions, so the results for the first 4096 indices
// along the axis are cached in tables.
class Spans {
 public:
  // With kWindows, span i is the range of inputs that output i reads. With kCoveringOutputs, span i
  // is the range of outputs whose windows cover input i.
  enum Kind { kWindows, kCoveringOutputs };

  Spans(const PoolParams& p, int a, Kind kind) : p_(p), a_(a), kind_(kind) {
    const Window& w = p.axis[a];
    spans_.resize(smaller(kind == kWindows ? w.out : w.in, kTable));
    divisors_.resize(smaller(w.out, kTable));
    for (i64 i = 0; i < i64(spans_.size()); ++i) spans_[i] = compute(i);
    for (i64 o = 0; o < i64(divisors_.size()); ++o) divisors_[o] = divisor_of<i64>(p, a, o);
  }

  STN_INLINE Span<i64> operator[](i64 i) const { return i < kTable ? spans_[i] : compute(i); }
  STN_INLINE i64 divisor(i64 o) const { return o < kTable ? divisors_[o] : compute_divisor(o); }

 private:
  static constexpr i64 kTable = 4096;

  __attribute__((noinline)) Span<i64> compute(i64 i) const {
    return kind_ == kWindows ? window_of(p_.axis[a_], i) : windows_over(p_.axis[a_], i);
  }
  __attribute__((noinline)) i64 compute_divisor(i64 o) const { return divisor_of<i64>(p_, a_, o); }

  const PoolParams& p_;
  int a_;
  Kind kind_;
  std::vector<Span<i64>> spans_;
  std::vector<i64> divisors_;
};

// The geometry of a forward or backward pooling pass. A forward pass reads the input and writes the
// output. A backward pass reads the output's gradient and writes the input's gradient.
struct PoolDirection {
  Spans x, y, z;
  i64 from[3], to[3];  // the sizes of the tensor that is read and of the tensor that is written
  i64 step[3];         // the distance between consecutive elements of a window
  i64 channels;

  PoolDirection(const PoolParams& p, Spans::Kind kind)
      : x(p, 0, kind), y(p, 1, kind), z(p, 2, kind), channels(p.channels) {
    const bool forward = kind == Spans::kWindows;
    for (int a = 0; a < 3; ++a) {
      from[a] = forward ? p.axis[a].in : p.axis[a].out;
      to[a] = forward ? p.axis[a].out : p.axis[a].in;
      step[a] = forward ? p.axis[a].dilation : 1;
    }
  }

  i64 from_plane() const { return from[0] * from[1] * from[2]; }
};

// Iterates over the rows of the tensor that a pooling pass writes. It increments (plane, z, y),
// which avoids the integer divisions needed to compute them from each row's number.
struct RowCursor {
  i64 plane, z, y;

  RowCursor(const PoolDirection& d, i64 row)
      : plane(row / d.to[1] / d.to[2]), z(row / d.to[1] % d.to[2]), y(row % d.to[1]) {}

  STN_INLINE void advance(const PoolDirection& d) {
    if (++y < d.to[1]) return;
    y = 0;
    if (++z < d.to[2]) return;
    z = 0;
    ++plane;
  }
};

}  // namespace stn
