// Average pooling, regular and adaptive.
#include "cuda/pool.h"

namespace stn {

STN_INLINE void average(const Pixel<true>& pixel, In input, Out output) {
  Values<R> sum = {};
  pixel.for_each_member([&](I x, I y, I z, bool is_valid) {
    Values<R> values[kMostValues];
    pixel.load_run(input, pixel.position_of(x, y, z), values);
    STN_UNROLL
    for (int r = 0; r < kRun; ++r) {
      STN_UNROLL
      for (int v = 0; v < kVector; ++v) sum.at[v] += is_valid ? values[r].at[v] : R(0);
    }
  });

  const R divisor = pixel.divisor(pixel.at[0], pixel.at[1], pixel.at[2]);
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) {
    const R total = sum_across(sum.at[v], team_size(), kTeamApart);
    // If the integer divisor is -1, negate instead of dividing, because dividing the most negative
    // integer by -1 overflows. Negation wraps around, as on the CPU.
    sum.at[v] = kIsInteger<R> && divisor == R(-1) ? -total : total / divisor;
  }
  if (pixel.writes) pixel.target.store(output, kDType, sum);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_avg_pool(const __grid_constant__ PoolParams p, const __grid_constant__ PoolLayout layout,
                 In input, Out output) {
  Pixel<true> pixel(p, layout);
  do {
    average(pixel, input, output);
  } while (pixel.next(layout));
}

}  // namespace stn
