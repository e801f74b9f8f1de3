// A differentiable joint histogram. Each value is spread over four bins by a cubic B-spline, and
// one SIMD vector holds those four bins. Sums are in float64, because a bin may receive millions of
// points.
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/threads.h"

namespace stn {
namespace {

using FourBins = Vec<double, 4>;
constexpr double kCyclesPerPoint = 10;
constexpr int kGroup = 64;  // the number of points whose positions are computed together

// Cubic polynomials in t, with the coefficient of t^3 first. They give the weight of each of a
// value's four bins, and the derivative of that weight.
using Spline = double[4][4];
constexpr Spline kWeights = {
    {-1. / 6, .5, -.5, 1. / 6}, {.5, -1, .5, 0}, {-.5, 0, .5, 0}, {1. / 6, 2. / 3, 1. / 6, 0}};
constexpr Spline kSlopes = {{0, 0, 0, 0}, {-.5, 1.5, -1.5, .5}, {1, -2, 1, 0}, {-.5, 0, .5, 0}};

// Returns a * b + c, in one instruction where the build has vectors of this size.
STN_INLINE FourBins mul_add_bins(FourBins a, FourBins b, FourBins c) {
#if defined(STN_AVX512) || defined(STN_AVX2)
  return _mm256_fmadd_pd(a, b, c);
#else
  return a * b + c;
#endif
}

// The positions of values in the histogram. Each value is spread over four consecutive bins, which
// start at bin `first`. The value lies between the second and the third of these bins. `t` is its
// fractional position, from 0 at the second bin to 1 at the third. A NaN is placed in the first
// four bins, with NaN weights.
struct BinPositions {
  STN_INLINE BinPositions(Doubles values, i64 bins) {
    const Doubles span = splat<Doubles>(double(bins - 3));
    const Doubles position = smaller(span, larger(Doubles{}, values * span));
    first = round_down(smaller(larger(position, Doubles{}), span - 1));
    t = position - first;
  }

  Doubles first, t;
};

// A group of points. The values of `a` select the histogram's rows, and those of `b` its columns.
// Computing the positions of many points at once, with one point in each lane, leaves little work
// for the loop that visits the histogram point by point.
struct Group {
  i64 cell[kGroup];  // the first of the point's 4x4 cells
  double row_factors[4][kGroup], column_t[kGroup], weight[kGroup];

  STN_INLINE FourBins row_factor(int k, i64 i) const { return splat<FourBins>(row_factors[k][i]); }
  STN_INLINE FourBins column_factors(i64 i) const {
    const FourBins t = splat<FourBins>(column_t[i]);
    FourBins sum = load_raw<FourBins>(kWeights[0]);
    STN_UNROLL
    for (int k = 1; k < 4; ++k) sum = mul_add_bins(sum, t, load_raw<FourBins>(kWeights[k]));
    return sum;
  }
};

// Calls body(index, group, i) for each point in [begin, end) of sample n, which is point i of
// `group`. The row factors are the point's weight times the spline's values, or times the spline's
// slopes if `Slopes` is true. Values that are clamped have no slope, so their weight is then 0.
template <class T, bool Slopes, class F>
STN_INLINE void for_each_point(const HistogramParams p, const In (&inputs)[3], i64 n, i64 begin,
                               i64 end, F body) {
  constexpr const Spline& spline = Slopes ? kSlopes : kWeights;
  Group group;
  for (i64 first = begin; first < end; first += kGroup) {
    const i64 points = smaller<i64>(end - first, kGroup);
    for_each_vector<kLanes<double>>(points, [&](i64 i, i64 count) STN_LAMBDA {
      const auto input = [&](int k) STN_LAMBDA {
        const T* sample = static_cast<const T*>(inputs[k]) + n * p.stride[k][0];
        return load_strided<double>(sample + (first + i) * p.stride[k][1], p.stride[k][1], count);
      };
      const Doubles a = input(0);
      Doubles weight = input(2);
      if (Slopes) weight = ((a < 0) | (a > 1)) ? Doubles{} : weight * double(p.bins - 3);
      const BinPositions row(a, p.bins), column(input(1), p.bins);
      store_raw(group.cell + i, to_index(row.first * double(p.bins) + column.first));
      store_raw(group.column_t + i, column.t);
      store_raw(group.weight + i, weight);
      STN_UNROLL
      for (int bin = 0; bin < 4; ++bin) {
        Doubles sum = splat<Doubles>(spline[Slopes][bin]);
        STN_UNROLL
        for (int k = Slopes + 1; k < 4; ++k)
          sum = mul_add(sum, row.t, splat<Doubles>(spline[k][bin]));
        store_raw(group.row_factors[bin] + i, sum * weight);
      }
    });
    for (i64 i = 0; i < points; ++i) body(first + i, group, i);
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
      const auto add = [sums, bins](i64, const Group& group, i64 i) STN_LAMBDA {
        if (group.weight[i] == 0) return;
        const FourBins columns = group.column_factors(i);
        double* cell = sums + 4 * group.cell[i];
        STN_UNROLL
        for (int k = 0; k < 4; ++k, cell += 4 * bins) {
          store_raw(cell, mul_add_bins(columns, group.row_factor(k, i), load_raw<FourBins>(cell)));
        }
      };
      for_each_point<T, false>(p, inputs, task / parts, part_start(p.points, parts, task % parts),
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
      const auto differentiate = [=](i64 index, const Group& group, i64 i) STN_LAMBDA {
        if (group.weight[i] == 0) {
          out[index] = 0;
          return;
        }
        const double* cell = table + group.cell[i];
        FourBins sum{};
        STN_UNROLL
        for (int k = 0; k < 4; ++k, cell += bins) {
          sum = mul_add_bins(load_raw<FourBins>(cell), group.row_factor(k, i), sum);
        }
        out[index] = T(sum_lanes(sum * group.column_factors(i)));
      };
      for_each_point<T, true>(p, inputs, n, part_start(p.points, parts, task % parts),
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
