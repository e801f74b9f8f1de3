// Turns fixed-point sums into the image's gradient.
//
//   kDType   of the gradient
//   kVector  elements per thread
#include "cuda/fixed_point.h"

namespace stn {

// Each of the images has `size` elements, and `per_image` blocks.
extern "C" __global__ void __launch_bounds__(kThreads)
    from_fixed_point(i64 images, i64 size, Divisor per_image, i64 bits, In sums, const u64* peaks,
                     Out image_grad) {
  I n = block_number();
  const I first = take_digit(n, per_image) * kThreads * kVector + threadIdx.x;
  if (n >= images) return;
  const FixedPoint fixed(read(peaks + n), bits);
  Values<i64> sum[kMostValues];
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) {
    const i64 at = n * size + smaller<I>(first + v * kThreads, I(size) - 1);
    sum[v] = load<i64>(sums, kInt64, at * kWords, kWords);
  }
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) {
    const I at = first + v * kThreads;
    if (at < I(size)) store_one(image_grad, kDType, n * size + at, fixed.value(sum[v].at));
  }
}

}  // namespace stn
