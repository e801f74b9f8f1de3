// Adaptive average pooling for the case that each pooling window is one long, contiguous range of
// memory. The backward kernel handles only global pooling (one output per channel), for both
// contiguous and channels_last tensors.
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

// Calls body(Tag<T>{}, plane) in parallel for every plane, where T is the element type. In a
// contiguous tensor, a plane is one channel of one image. In a channels_last tensor, a plane is one
// whole image.
template <class F>
void for_each_plane(const PoolParams& p, F body) {
  with_float(p.dtype, [&](auto tag) {
    parallel_for(p.planes, threads_for(p.planes * (20 + 0.1 * in_plane(p) * p.channels)),
                 [&](i64 begin, i64 end) {
                   for (i64 plane = begin; plane < end; ++plane) body(tag, plane);
                 });
  });
}

}  // namespace

void avg_pool(const PoolParams& p, In input, Out output) {
  PoolParams flat = p;
  flat.axis[0].in = in_plane(p);
  const Spans windows(flat, 0, Spans::kWindows);
  for_each_plane(
      p, [=, &windows, size = in_plane(p), outputs = out_plane(p)](auto tag, i64 plane) STN_LAMBDA {
        using T = typename decltype(tag)::type;
        // A window is summed in blocks of this many elements. The sums of the blocks are then added
        // in float64, so that the sum of a large window stays accurate.
        constexpr i64 kBlock = 4096;
        for (i64 o = 0; o < outputs; ++o) {
          const Span<i64> window = windows[o];
          const T* from = static_cast<const T*>(input) + plane * size + window.first;
          double sum = 0;
          for (i64 i = 0; i < window.count; i += kBlock)
            sum += sum_block<Compute<T>>(from + i, smaller(kBlock, window.count - i));
          write(static_cast<T*>(output) + plane * outputs + o, sum / double(window.count));
        }
      });
}

void avg_pool_grad(const PoolParams& p, In grad, Out input_grad) {
  for_each_plane(p, [=, C = p.channels, pixels = in_plane(p)](auto tag, i64 plane) STN_LAMBDA {
    using T = typename decltype(tag)::type;
    using R = Compute<T>;
    const T* g = static_cast<const T*>(grad) + plane * C;
    const i64 size = pixels * C;
    T* to = static_cast<T*>(input_grad) + plane * size;
    if (C == 1) {
      const auto pixel_grad = narrow<T>(splat<Vec<R>>(read<R>(g) / R(pixels)));
      return for_each_vector<kLanes<R>>(
          size, [&](i64 i, i64 count) STN_LAMBDA { store_raw(to + i, pixel_grad, count); });
    }
    for_each_vector<kLanes<R>>(C, [&](i64 c, i64 count) STN_LAMBDA {
      store(to + c, load<R>(g + c, count) / R(pixels), count);
    });
    // All pixels have the same gradient, so copy the first pixel's gradient to the others. Each
    // `memcpy` copies everything written so far, until that block becomes too large for the cache.
    // After that, the block size stays fixed.
    for (i64 done = C, piece = C; done < size; done += piece) {
      if (done <= 2048) piece = done;
      memcpy(to + done, to, smaller(piece, size - done) * sizeof(T));
    }
  });
}

}  // namespace stn::global
