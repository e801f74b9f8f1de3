// The sampler's backward pass can accumulate the image's gradient in fixed point (see
// fixed_point.h). This kernel converts those sums to floating point.
//
//   kDType   the dtype of the gradient
//   kVector  the number of elements per thread
#include "cuda/fixed_point.h"

namespace stn {

// The layout of the image's gradient, which is dense with the shape (images, channels, pixels) or
// (images, pixels, channels).
struct SumsLayout {
  i64 images;
  i64 size;        // the number of elements per image
  Divisor blocks;  // the number of thread blocks per image
  Divisor channels;
  Divisor channel_stride;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_from_fixed_point(const __grid_constant__ SumsLayout layout, i64 bits, In sums,
                         const u32* peaks, Out image_grad) {
  I n = block_number();
  const I first = take_digit(n, layout.blocks) * kThreads * kVector + threadIdx.x;
  if (n >= layout.images) return;
  sums = opaque(advance(sums, kInt64, n * layout.size * kWords));
  peaks = opaque(peaks + n * layout.channels.value);
  image_grad = opaque(advance(image_grad, kDType, n * layout.size));

  I at[kMostValues];
  u32 peak[kMostValues];
  Values<i64> sum[kMostValues];
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) {
    I rest = at[v] = smaller<I>(first + v * kThreads, I(layout.size) - 1);
    take_digit(rest, layout.channel_stride);
    peak[v] = read(peaks + take_digit(rest, layout.channels));
    sum[v] = load<i64>(sums, kInt64, i64(at[v]) * kWords, kWords);
  }
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) {
    store_one(image_grad, kDType, at[v], FixedPoint(peak[v], bits).value(sum[v].at));
  }
}

}  // namespace stn
