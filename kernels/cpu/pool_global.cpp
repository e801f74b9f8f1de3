// The average of each whole plane of a contiguous tensor.
#include "cpu/pool.h"

namespace stn::global {
namespace {

template <class R, class T>
STN_INLINE R sum_block(const T* from, i64 total) {
  constexpr int L = kLanes<R>;
  Vec<R> sum[4] = {};
  i64 i = 0;
  for (; i + 4 * L <= total; i += 4 * L) {
    STN_UNROLL
    for (int k = 0; k < 4; ++k) sum[k] += load<R>(from + i + k * L);
  }
  for (; i < total; i += L) sum[0] += load<R>(from + i, total - i);
  return sum_lanes((sum[0] + sum[1]) + (sum[2] + sum[3]));
}

// Calls body(Tag<T>, plane) for every plane.
template <class F>
void for_each_plane(const PoolParams& p, F body) {
  with_float(p.dtype, [&](auto tag) {
    parallel_for(p.planes, threads_for(p.planes * (20 + 0.1 * in_plane(p))),
                 [&](i64 begin, i64 end) {
                   for (i64 plane = begin; plane < end; ++plane) body(tag, plane);
                 });
  });
}

}  // namespace

void avg_pool(const PoolParams& p, In input, Out output) {
  for_each_plane(p, [=, size = in_plane(p)](auto tag, i64 plane) STN_LAMBDA {
    using T = typename decltype(tag)::type;
    constexpr i64 kBlock = 4096;  // summed in double from there on, so a large plane loses nothing
    double sum = 0;
    for (i64 i = 0; i < size; i += kBlock) {
      sum += sum_block<Compute<T>>(static_cast<const T*>(input) + plane * size + i,
                                   smaller(kBlock, size - i));
    }
    write(static_cast<T*>(output) + plane, sum / double(size));
  });
}

void avg_pool_grad(const PoolParams& p, In grad, Out input_grad) {
  for_each_plane(p, [=, size = in_plane(p)](auto tag, i64 plane) STN_LAMBDA {
    using T = typename decltype(tag)::type;
    using R = Compute<T>;
    const auto share =
        narrow<T>(splat<Vec<R>>(read<R>(static_cast<const T*>(grad) + plane) / R(size)));
    T* to = static_cast<T*>(input_grad) + plane * size;
    for_each_vector<kLanes<R>>(
        size, [&](i64 i, i64 count) STN_LAMBDA { store_raw(to + i, share, count); });
  });
}

}  // namespace stn::global
