// The gradient of a joint histogram with respect to its first input. Each thread computes one
// point.
#include "cuda/histogram.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_joint_histogram_grad(const __grid_constant__ HistogramParams p, Divisor points,
                             const R* grad, const R* a, const R* b, const R* weights, R* a_grad) {
  const I number = block_number() * kThreads + I(threadIdx.x);
  I n = number;
  const I point = take_digit(n, points);
  if (n >= p.batch) return;

  const R value = value_at(p, 0, a, n, point), weight = value_at(p, 2, weights, n, point);
  if (weight == 0 || value < 0 || value > 1) return write(a_grad + number, R(0));
  const BinPosition row(value, p.bins), column(value_at(p, 1, b, n, point), p.bins);
  const R* const corner = grad + (n * p.bins + row.first) * p.bins + column.first;
  R sum = 0;
  STN_UNROLL
  for (int j = 0; j < 4; ++j) {
    STN_UNROLL
    for (int k = 0; k < 4; ++k) {
      sum += read(corner + j * p.bins + k) * row.slope(j) * column.weight(k);
    }
  }
  write(a_grad + number, sum * weight * R(p.bins - 3));
}

}  // namespace stn
