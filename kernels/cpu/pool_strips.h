// Pooling in two stages, for windows of any size. This method also handles channels_last inputs
// that have only a few channels.
//
// The first stage reduces the input rows of each window to one row, which needs no shuffles. These
// reduced rows are stored one after another in a buffer of a few thousand elements, called a strip.
//
// The second stage reduces the strip along x. It computes one SIMD vector of outputs at a time, so
// each vector lane has its own pooling window. For any stride, two loads and one permute give each
// lane the next element of its window. The outputs in one vector (an OutputRun) may continue from
// one row into the next, so short rows waste no lanes.
#pragma once

#include "cpu/pool.h"

namespace stn {

// Pooling first reduces the rows of each window to one row, and stores these rows in a buffer
// called a strip. The second stage reduces the strip along x. This class precomputes the indices
// and divisors of the second stage, for output columns [left, right) of every row.
template <class R>
class StripPlan {
 public:
  using I = Index<R>;
  static constexpr int L = kLanes<R>;
  static constexpr i64 kElements = 1024;

  // Up to L consecutive outputs that are computed together, one per vector lane.
  struct OutputRun {
    // The pooling window of lane i starts at index base + start[i] of the buffer of reduced rows
    // (the strip). start[i] is below 2 * L.
    Vec<I> start;
    Vec<I> count;
    Vec<R> divisor;
    i64 base, taps;
    i64 output;  // the index of lane 0's output among all outputs computed from the strip
    int lanes;
    bool wide;  // true if there is just one output, which pools L or more adjacent elements
  };

  // Returns how many output columns to process together. The number is chosen so that the input
  // elements that these columns read from one row are not many more than kElements.
  static i64 columns(const PoolDirection& d) {
    return smaller(d.to[0],
                   larger<i64>(L, kElements / d.channels * d.to[0] / larger(d.from[0], d.to[0])));
  }

  // Precomputes which input elements are pooled for output columns [begin, right). The indices from
  // the previous call are reused if possible. If `forward` is true (a forward pass), also computes
  // each output's averaging divisor.
  void prepare(const PoolDirection& d, const Window& w, i64 begin, i64 right, i64 all_rows,
               bool forward) {
    if (begin == left) return;
    left = begin;
    // The indices are relative to `first`, the first input column that is read. If the pooling
    // windows have a fixed size and include no padding, all column ranges of equal width have the
    // same indices. If that applies to this range and the previous one, update only `first`.
    const i64 start = left * w.stride - w.padding;
    const bool repeats = forward && w.kernel != 0 && start >= 0 &&
                         (right - 1) * w.stride - w.padding + (w.kernel - 1) * w.dilation < w.in;
    const bool reusable = repeats && repeats_ && right - left == pixels_;
    repeats_ = repeats;
    if (reusable) {
      first = start;
      return;
    }

    pixels_ = right - left;
    outputs = pixels_ * d.channels;
    i64 end = 0;
    first = d.from[0];
    for (i64 x = left; x < right; ++x) {
      const Span<i64> span = d.x[x];
      if (span.count == 0) continue;
      first = smaller(first, span.first);
      end = larger(end, span.first + (span.count - 1) * d.step[0] + 1);
    }
    first = smaller(first, end);
    width = (end - first) * d.channels;
    rows = pixels_ < d.to[0]
               ? 1
               : smaller(all_rows, larger<i64>(1, kElements / larger(width, outputs)));
    slack = 2 * L + width;
    form_runs(d, forward);
  }

  i64 left = -1;
  i64 first = 0;    // the first input column that is read
  i64 width = 0;    // the number of elements that are read from each input row
  i64 outputs = 0;  // the number of outputs in each row
  i64 rows = 0;     // the number of rows in the strip (the buffer of intermediate results)
  i64 slack = 0;    // the number of elements that a load may read past the strip's end
  std::vector<OutputRun> runs;

 private:
  void form_runs(const PoolDirection& d, bool forward) {
    runs.clear();
    I start[L], count[L];
    R divisor[L];
    OutputRun run{};
    const auto close = [&] {
      for (int i = run.lanes; i < L; ++i) start[i] = count[i] = 0, divisor[i] = 1;
      run.start = load<I>(start);
      run.count = load<I>(count);
      run.divisor = load<R>(divisor);
      runs.push_back(run);
      run.output += run.lanes;
      run.lanes = 0;
    };
    for (i64 row = 0; row < rows; ++row) {
      for (i64 x = left; x < left + pixels_; ++x) {
        const Span<i64> span = d.x[x];
        const bool wide = L > 1 && span.count >= L && d.step[0] * d.channels == 1;
        for (i64 c = 0; c < d.channels; ++c) {
          const i64 at =
              span.count ? row * width + (span.first - first) * d.channels + c : run.base;
          const bool fits =
              run.lanes < L && !wide && !run.wide && at >= run.base && at < run.base + 2 * L;
          if (run.lanes && !fits) close();
          if (run.lanes == 0) run.base = at, run.taps = 0, run.wide = wide;
          start[run.lanes] = I(at - run.base);
          count[run.lanes] = I(span.count);
          divisor[run.lanes++] = forward ? R(d.x.divisor(x)) : R(1);
          run.taps = larger(run.taps, span.count);
        }
      }
    }
    close();
  }

  i64 pixels_ = 0;
  bool repeats_ = false;
};

// A group of up to eight input rows of one pooling window, which are reduced together. A taller
// window is processed in several such groups, so that memory is still read nearly in order.
struct RowBatch {
  static constexpr int kMaxBatchRows = 8;
  int count;
  bool starts;                  // true if these are the pooling window's first rows
  i64 position[kMaxBatchRows];  // for each row, the flat index of the first pixel that is read
  i64 y[kMaxBatchRows], z[kMaxBatchRows];
};

// Finds the input rows that contribute to row `row` of the result. Calls reduce(batch) for each
// RowBatch, which holds up to eight of those rows. If no rows contribute, `reduce` is called once
// with an empty RowBatch.
template <class F>
STN_INLINE void for_each_batch(const PoolDirection& d, const RowCursor& row, i64 first_column,
                               F reduce) {
  const Span<i64> ys = d.y[row.y], zs = d.z[row.z];
  RowBatch batch;
  batch.starts = true;
  i64 j = 0, k = ys.count ? 0 : zs.count;
  do {
    for (batch.count = 0; batch.count < RowBatch::kMaxBatchRows && k < zs.count; ++batch.count) {
      const i64 y = ys.first + j * d.step[1], z = zs.first + k * d.step[2];
      batch.position[batch.count] = (z * d.from[1] + y) * d.from[0] + first_column;
      batch.y[batch.count] = y;
      batch.z[batch.count] = z;
      if (++j == ys.count) j = 0, ++k;
    }
    reduce(batch);
    batch.starts = false;
  } while (k < zs.count);
}

// Pools the whole tensor in two stages. The first stage reduces the rows of each window to one row
// of a buffer, called the strip. The second stage reduces the strip along x, with the indices that
// a StripPlan has precomputed. make_reducer() must return an object with these methods:
//
//   resize(plan)                     allocates memory for a strip
//   reduce_rows(plan, cursor, r)     computes row r of the strip
//   reduce_run(run, target, count)   computes one vector of `count` outputs, and writes them at
//                                    offset `target`
template <class R, class Make>
void pool_in_strips(const PoolParams& p, const PoolDirection& d, bool forward, Make make_reducer) {
  const i64 all_rows = p.planes * d.to[2] * d.to[1], columns = StripPlan<R>::columns(d);
  const i64 pieces = ceil_div(d.to[0], columns);
  parallel_for(pieces * all_rows, pool_threads(p), [&](i64 begin, i64 end) {
    auto reducer = make_reducer();
    StripPlan<R> plan;
    for (i64 task = begin; task < end;) {
      const i64 left = task / all_rows * columns, row = task % all_rows;
      // `plan` holds precomputed indices for a group of rows. Computing the indices takes several
      // times as long as pooling those rows. So limit `plan` to about an eighth of the rows in
      // [begin, end), and reuse it for the remaining rows.
      plan.prepare(d, p.axis[0], left, smaller(left + columns, d.to[0]), (end - begin) / 8 + 1,
                   forward);
      reducer.resize(plan);
      const i64 rows = smaller(plan.rows, smaller(end - task, all_rows - row));
      RowCursor cursor(d, row);
      for (i64 r = 0; r < rows; ++r, cursor.advance(d)) reducer.reduce_rows(plan, cursor, r);
      const i64 target = (row * d.to[0] + left) * d.channels, outputs = rows * plan.outputs;
      for (const auto& run : plan.runs) {
        if (run.output >= outputs) break;
        reducer.reduce_run(run, target + run.output, smaller<i64>(run.lanes, outputs - run.output));
      }
      task += rows;
    }
  });
}

// The buffer between the two stages of pooling. It holds rows that are already reduced vertically,
// but not yet along x. A vector load may read past the rows that are in use, but those extra
// elements never affect a result.
template <class R>
class Strip {
 public:
  void resize(i64 size) {
    if (size <= size_) return;
    memset(memory_.reserve(size), 0, size * sizeof(R));
    size_ = size;
  }

  STN_INLINE R* at(i64 offset) const { return memory_.data() + offset; }

  STN_INLINE Vec<R> taps(i64 offset, IndexVec<R> start) const {
    return permute(load<R>(at(offset)), load<R>(at(offset + kLanes<R>)), start);
  }

 private:
  Scratch<R> memory_;
  i64 size_ = 0;
};

}  // namespace stn
