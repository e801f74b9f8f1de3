// Computes partial joint histograms. The points (pixel pairs) of each batch item are divided into
// subsets, and each subset gets its own histogram. sum_parts.cu then adds up these histograms.
//
// Each thread computes one histogram cell, by looping over all the points that its block has put
// in shared memory. Atomic additions would do less work, but they have two drawbacks. The uniform
// background of a medical scan would send most of them to the same few cells. The order of atomic
// additions also varies, so the rounded sums would change from run to run.
#include "cuda/histogram.h"

namespace stn {

// The points (pixel pairs) of each batch item are divided into `parts` subsets, and each subset
// gets its own histogram. `tables` holds these histograms, with the shape
// (batch, parts, bins * bins). `groups` is the number of thread blocks per histogram.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_joint_histogram(const __grid_constant__ HistogramParams p, Divisor parts, Divisor groups,
                        const R* a, const R* b, const R* weights, double* tables) {
  I n = block_number();
  const int bins = int(p.bins), thread = threadIdx.x;
  const int cell = int(take_digit(n, groups)) * kThreads + thread;
  const I part = take_digit(n, parts);
  if (n >= p.batch) return;

  __shared__ int first_row[kThreads], first_column[kThreads];
  __shared__ R row_weight[4][kThreads], column_weight[4][kThreads];
  const int my_row = cell / bins, my_column = cell % bins;
  double sum = 0;
  for (i64 start = i64(part) * kThreads; start < p.points; start += parts.value * kThreads) {
    const i64 point = start + thread;
    const R weight = point < p.points ? value_at(p, 2, weights, n, point) : 0;
    __syncthreads();
    // A point of weight 0 is assigned to bins -4 to -1. These bins lie outside the histogram, so
    // the point adds nothing.
    first_row[thread] = first_column[thread] = -4;
    if (weight != 0) {
      const BinPosition row(value_at(p, 0, a, n, point), bins);
      const BinPosition column(value_at(p, 1, b, n, point), bins);
      first_row[thread] = row.first;
      first_column[thread] = column.first;
      STN_UNROLL
      for (int k = 0; k < 4; ++k) {
        row_weight[k][thread] = row.weight(k);
        column_weight[k][thread] = column.weight(k) * weight;
      }
    }
    __syncthreads();
    for (int i = 0; i < kThreads; ++i) {
      const u32 j = my_row - first_row[i], k = my_column - first_column[i];
      if (j < 4 && k < 4) sum += row_weight[j][i] * column_weight[k][i];
    }
  }
  if (my_row < bins) write(tables + (n * parts.value + part) * bins * bins + cell, sum);
}

}  // namespace stn
