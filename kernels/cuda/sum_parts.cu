// Adds up the partial sums that the thread blocks of an earlier kernel wrote. The result is either
// a histogram or the gradient of a transformation matrix. Each entry of the result is computed by
// one thread block.
//
// Compile-time option:
//   kDType  the dtype of the result
#include "cuda/elements.h"

namespace stn {

// `parts` has the shape (matrices, count, entries), and is summed over its middle axis.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_sum_parts(i64 matrices, i64 count, Divisor entries, const double* parts, Out sums) {
  I n = block_number();
  const I entry = take_digit(n, entries);
  if (n >= matrices) return;
  double sum = 0;
  for (i64 part = threadIdx.x; part < count; part += blockDim.x) {
    sum += read(parts + (n * count + part) * entries.value + entry);
  }
  sum = sum_across(sum, blockDim.x);
  if (threadIdx.x == 0) store_one(sums, kDType, block_number(), sum);
}

}  // namespace stn
