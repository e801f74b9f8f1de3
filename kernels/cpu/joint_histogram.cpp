// A differentiable joint histogram. Each value is spread over four bins by a cubic B-spline, and
// one SIMD vector holds those four bins. Sums are in float64, because a bin may receive millions of
// points.
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/threads.h"

namespace stn {
namespace {

using FourBins = Vec<double, 4>;
constexpr double kCyclesPerPoint = 20;

// The position of a value in the histogram. Each value is spread over four consecutive bins, which
// start at bin `first`. The value lies between the second and the third of these bins. `t` is its
// fractional position, from 0 at the second bin to 1 at the third. A NaN is placed in the first
// four bins, with NaN weights.
struct BinPosition {
  STN_INLINE BinPosition(double value, i64 bins) {
    const double span = double(bins - 3);
    const double position = smaller(span, larger(0.0, value * span));
    first = i64(smaller(larger(position, 0.0), span - 1));
    t = position - double(first);
  }

  STN_INLINE FourBins bin_weights() const {
    constexpr FourBins c3{-1. / 6, .5, -.5, 1. / 6}, c2{.5, -1, .5, 0}, c1{-.5, 0, .5, 0},
        c0{1. / 6, 2. / 3, 1. / 6, 0};
    return (c3 * t + c2) * (t * t) + (c1 * t + c0);
  }
  STN_INLINE FourBins slopes() const {
    constexpr FourBins c2{-.5, 1.5, -1.5, .5}, c1{1, -2, 1, 0}, c0{-.5, 0, .5, 0};
    return (c2 * t + c1) * t + c0;
  }

  i64 first;
  double t;
};

// Calls body(i, a, b, weight) for each point i in [begin, end) of sample n.
template <class T, class F>
STN_INLINE void for_each_point(const HistogramParams p, const In (&inputs)[3], i64 n, i64 begin,
                               i64 end, F body) {
  const auto sample = [&](int k) { return static_cast<const T*>(inputs[k]) + n * p.stride[k][0]; };
  const T *a = sample(0), *b = sample(1), *weights = sample(2);
  for (i64 i = begin; i < end; ++i) {
    body(i, a[i * p.stride[0][1]], b[i * p.stride[1][1]], weights[i * p.stride[2][1]]);
  }
}

template <class T>
void forward(const HistogramParams& p, const In (&inputs)[3], T* tables) {
  const i64 bins = p.bins, cells = bins * bins;
  const int threads = threads_for(p.batch * (kCyclesPerPoint * p.points + 4.0 * cells));
  const i64 parts = parts_per_item(p.batch, threads, p.points / cells);
  const Scratch<double> partial(p.batch * parts * cells);
  parallel_for(p.batch * parts, threads, [&](i64 begin, i64 end) {
    // A point updates four consecutive histogram cells with one vector addition. If the cells were
    // stored in an ordinary array, the four-cell ranges of different points would partly overlap,
    // and each load would have to wait for the previous store. Each cell therefore has its own
    // vector of four partial sums: one for itself and one for each of the next three cells.
    const Scratch<double> scratch(4 * cells);
    double* const sums = scratch.data();
    for (i64 task = begin; task < end; ++task) {
      memset(sums, 0, 4 * cells * sizeof(double));
      const auto add = [sums, bins](i64, T a, T b, T weight) STN_LAMBDA {
        if (weight == 0) return;
        const BinPosition row(a, bins), column(b, bins);
        const FourBins row_factors = row.bin_weights(),
                       column_factors = column.bin_weights() * double(weight);
        STN_UNROLL
        for (int k = 0; k < 4; ++k) {
          double* const cell = sums + 4 * ((row.first + k) * bins + column.first);
          store_raw(cell, load_raw<FourBins>(cell) + column_factors * row_factors[k]);
        }
      };
      for_each_point<T>(p, inputs, task / parts, part_start(p.points, parts, task % parts),
                        part_start(p.points, parts, task % parts + 1), add);
      for (i64 cell = 0; cell < cells; ++cell) {
        double total = 0;
        for (i64 k = 0; k <= smaller<i64>(cell, 3); ++k) total += sums[4 * (cell - k) + k];
        partial.data()[task * cells + cell] = total;
      }
    }
  });
  for (i64 n = 0; n < p.batch; ++n) {
    for (i64 cell = 0; cell < cells; ++cell) {
      double total = 0;
      for (i64 k = 0; k < parts; ++k) total += partial.data()[(n * parts + k) * cells + cell];
      tables[n * cells + cell] = T(total);
    }
  }
}

template <class T>
void backward(const HistogramParams& p, const T* grad, const In (&inputs)[3], T* a_grad) {
  const i64 bins = p.bins, cells = bins * bins;
  const int threads = threads_for(kCyclesPerPoint * p.batch * p.points);
  const i64 parts = parts_per_item(p.batch, threads, p.points / cells);
  parallel_for(p.batch * parts, threads, [&](i64 begin, i64 end) {
    const Scratch<double> scratch(cells);
    double* const table = scratch.data();
    for (i64 task = begin; task < end; ++task) {
      const i64 n = task / parts;
      for (i64 cell = 0; cell < cells; ++cell) table[cell] = grad[n * cells + cell];
      T* const out = a_grad + n * p.points;
      const auto differentiate = [table, bins, out](i64 i, T a, T b, T weight) STN_LAMBDA {
        if (weight == 0 || a < 0 || a > 1) {
          out[i] = 0;
          return;
        }
        const BinPosition row(a, bins), column(b, bins);
        const FourBins row_factors = row.slopes();
        FourBins sum{};
        STN_UNROLL
        for (int k = 0; k < 4; ++k) {
          sum += load_raw<FourBins>(table + (row.first + k) * bins + column.first) * row_factors[k];
        }
        sum *= column.bin_weights();
        out[i] = T((sum[0] + sum[1] + (sum[2] + sum[3])) * weight * double(bins - 3));
      };
      for_each_point<T>(p, inputs, n, part_start(p.points, parts, task % parts),
                        part_start(p.points, parts, task % parts + 1), differentiate);
    }
  });
}

}  // namespace

void joint_histogram(const HistogramParams& p, In a, In b, In weights, Out table) {
  if (p.dtype == kFloat64) return forward(p, {a, b, weights}, static_cast<double*>(table));
  forward(p, {a, b, weights}, static_cast<float*>(table));
}

void joint_histogram_grad(const HistogramParams& p, In grad, In a, In b, In weights, Out a_grad) {
  if (p.dtype == kFloat64) {
    backward(p, static_cast<const double*>(grad), {a, b, weights}, static_cast<double*>(a_grad));
  } else {
    backward(p, static_cast<const float*>(grad), {a, b, weights}, static_cast<float*>(a_grad));
  }
}

}  // namespace stn
