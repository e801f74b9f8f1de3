// Reads the grid or matrix that gives the sampling coordinates, and writes the gradient of that
// grid or matrix. The code calls either one the "source". It uses these compile-time constants:
//
//   kKind, kSourceDType  the values of `kind` and `dtype` in SourceParams
//   kGridPairs           whether each (x, y) pair of a 2D grid can be read with one vector load
#pragma once

#include "cuda/tiles.h"

namespace stn {

STN_INLINE int matrix_rows() { return kKind == kProjective ? D + 1 : D; }

// Loads theta and scales it to pixel units. The scaling needs float64, which is slow on most GPUs.
// So each thread of a warp scales only one matrix entry, and shares it with the other threads.
STN_INLINE Matrix<R, D> load_matrix(const SourceParams& p, In theta) {
  const int entry = smaller<int>(threadIdx.x % kWarp, matrix_rows() * (D + 1) - 1);
  const int row = entry / (D + 1), column = entry % (D + 1);
  const i64 at = row * p.stride[1] + column * p.stride[2];
  const R own_entry = matrix_entry<R>(p, row, column, load_one<double>(theta, kSourceDType, at));
  Matrix<R, D> matrix = {};
  STN_UNROLL
  for (int e = 0; e < matrix_rows() * (D + 1); ++e) {
    matrix.entry[e / (D + 1)][e % (D + 1)] = __shfl_sync(kAllLanes, own_entry, e);
  }
  STN_UNROLL
  for (int a = 0; a < D; ++a) matrix.shift[a] = R(p.shift[a]);
  return matrix;
}

STN_INLINE Point normalized(const SourceParams& p, Point point) {
  STN_UNROLL
  for (int a = 0; a < D; ++a) point.position[a] = normalized_position<R>(p, a, point.position[a]);
  return point;
}

STN_INLINE In source_item(const SourceParams& p, In source, I n) {
  return opaque(advance(source, kSourceDType, p.batch == 1 ? 0 : n * p.stride[0]));
}

STN_INLINE Values<R> load_grid(const SourceParams& p, In item, const Point& point) {
  if (kGridPairs) return load<R>(item, kSourceDType, 2 * point.number, 2);
  Values<R> entry;
  STN_UNROLL
  for (int a = 0; a < D; ++a) {
    entry.at[a] = load_one<R>(item, kSourceDType, point.number * I(p.stride[1]) + a * p.stride[2]);
  }
  return entry;
}

// Writes the D values in `entry` to the position of `point`, in batch item n of `grid`.
STN_INLINE void store_grid(const SourceParams& p, Out grid, I n, const Point& point,
                           const R* entry) {
  const i64 points = p.size[0] * p.size[1] * p.size[2];
  const Out item = opaque(advance(grid, kSourceDType, n * points * D));
  if (kGridPairs) return store(item, kSourceDType, 2 * point.number, 2, entry);
  STN_UNROLL
  for (int a = 0; a < D; ++a) {
    store_one(item, kSourceDType, p.planar_grad ? a * points + point.number : point.number * D + a,
              entry[a]);
  }
}

// One thread's partial sum of the gradient with respect to the matrix M. M is theta, converted to
// pixel units (see SourceParams).
struct MatrixGradient {
  R sum[D + 1][D + 1] = {};

  STN_INLINE void add(const Point& point, const R* grad) {
    STN_UNROLL
    for (int row = 0; row < matrix_rows(); ++row) {
      add_row_gradient<D>(point.real ? grad[row] : R(0), point.position, sum[row]);
    }
  }

  // Sums theta's gradient over the block's threads, and writes it to matrices[block_number()]. If
  // several blocks contribute to one theta, the caller passes float64 as `dtype`, and sum_parts.cu
  // later adds up the blocks' results. No atomics are used, so the result is deterministic.
  STN_INLINE void store_total(const SourceParams& p, Out matrices, int dtype) const {
    __shared__ R warp_sums[kThreads / kWarp][(D + 1) * (D + 1)];
    const int entries = matrix_rows() * (D + 1), thread = threadIdx.x;
    STN_UNROLL
    for (int e = 0; e < entries; ++e) {
      const R total = sum_across(sum[e / (D + 1)][e % (D + 1)], kWarp);
      if (thread % kWarp == 0) warp_sums[thread / kWarp][e] = total;
    }
    __syncthreads();
    if (thread >= entries) return;
    double total = 0;
    for (u32 warp = 0; warp < blockDim.x / kWarp; ++warp) total += warp_sums[warp][thread];
    store_one(matrices, dtype, i64(block_number()) * entries + thread,
              total * p.factor[thread / (D + 1)][thread % (D + 1)]);
  }
};

}  // namespace stn
