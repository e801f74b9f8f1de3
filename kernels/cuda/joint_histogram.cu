// The shares of a joint histogram, one table for each part of a sample's points.
//
// Each thread owns a cell, and looks through all the points that its block has laid out in shared
// memory. Atomics would do less work, but a scan's background sends most of them to the same few
// cells, and their order would change the sums from run to run.
#include "cuda/histogram.h"

namespace stn {

// `tables` is (batch, parts, cells). It takes `groups` blocks to own one table's cells.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_joint_histogram(const __grid_constant__ HistogramParams p, Divisor parts, Divisor groups,
                        const R* a, const R* b, const R* weights, double* tables) {
  I n = block_number();
  const int bins = int(p.bins), me = threadIdx.x;
  const int cell = int(take_digit(n, groups)) * kThreads + me;
  const I part = take_digit(n, parts);
  if (n >= p.batch) return;

  __shared__ int first_row[kThreads], first_column[kThreads];
  __shared__ R down[4][kThreads], across[4][kThreads];
  const int my_row = cell / bins, my_column = cell % bins;
  double sum = 0;
  for (i64 start = i64(part) * kThreads; start < p.points; start += parts.value * kThreads) {
    const i64 point = start + me;
    const R weight = point < p.points ? value_at(p, 2, weights, n, point) : 0;
    __syncthreads();
    first_row[me] = first_column[me] = -4;  // which reaches no cell
    if (weight != 0) {
      const Place row(value_at(p, 0, a, n, point), bins);
      const Place column(value_at(p, 1, b, n, point), bins);
      first_row[me] = row.first;
      first_column[me] = column.first;
      STN_UNROLL
      for (int k = 0; k < 4; ++k) {
        down[k][me] = row.share(k);
        across[k][me] = column.share(k) * weight;
      }
    }
    __syncthreads();
    for (int i = 0; i < kThreads; ++i) {
      const u32 j = my_row - first_row[i], k = my_column - first_column[i];
      if (j < 4 && k < 4) sum += down[j][i] * across[k][i];
    }
  }
  if (my_row < bins) write(tables + (n * parts.value + part) * bins * bins + cell, sum);
}

}  // namespace stn
