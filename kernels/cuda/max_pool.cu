// Max pooling, regular and adaptive.
//
//   kIndexDType  the dtype of the argmax indices, or -1 if they are not stored
#include "cuda/pool.h"

namespace stn {

// Returns the lowest value of the dtype (minus infinity for floats), which is the result of max
// pooling over an empty window.
STN_INLINE R lowest() {
  if (!kIsInteger<R>) return R(bit_cast<float>(0xff800000));
  return kDType == kUInt8 ? R(0) : R(i64(~u64(0) << (8 * size_of(kDType) - 1)));
}

STN_INLINE void find_maximum(const Pixel<true>& pixel, In input, Out output, Out indices) {
  const Span<I>* span = pixel.span;
  const bool empty = span[0].count == 0 || span[1].count == 0 || span[2].count == 0;
  Values<R> best;
  Values<I> argmax;
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) {
    best.at[v] = lowest();
    argmax.at[v] = empty ? -1 : pixel.position_of(span[0].first, span[1].first, span[2].first);
  }

  pixel.for_each_member([&](I x, I y, I z, bool is_valid) {
    const I place = pixel.position_of(x, y, z);
    Values<R> values[kMostValues];
    pixel.load_run(input, place, values);
    STN_UNROLL
    for (int r = 0; r < kRun; ++r) {
      STN_UNROLL
      for (int v = 0; v < kVector; ++v) {
        const bool take = is_valid & replaces_maximum(values[r].at[v], best.at[v]);
        best.at[v] = take ? values[r].at[v] : best.at[v];
        argmax.at[v] = take ? place + r : argmax.at[v];
      }
    }
  });

  // Combine the maxima of the threads that share this window. Two candidates are always compared in
  // the order of their positions in memory, as a single thread would compare them. Ties and NaNs
  // therefore give the same result as with a single thread.
  STN_UNROLL
  for (int distance = kTeamApart; distance < kTeamApart * team_size(); distance *= 2) {
    STN_UNROLL
    for (int v = 0; v < kVector; ++v) {
      const R other = exchange(best.at[v], distance);
      const I place = exchange(argmax.at[v], distance);
      const bool take = place >= argmax.at[v] ? replaces_maximum(other, best.at[v])
                                              : !replaces_maximum(best.at[v], other);
      best.at[v] = take ? other : best.at[v];
      argmax.at[v] = take ? place : argmax.at[v];
    }
  }

  if (!pixel.writes) return;
  pixel.target.store(output, kDType, best);
  if (kIndexDType >= 0) pixel.target.store(indices, kIndexDType, argmax);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_max_pool(const __grid_constant__ PoolParams p, const __grid_constant__ PoolLayout layout,
                 In input, Out output, Out indices) {
  Pixel<true> pixel(p, layout);
  do {
    find_maximum(pixel, input, output, indices);
  } while (pixel.next(layout));
}

}  // namespace stn
