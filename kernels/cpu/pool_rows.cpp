// Pooling kernels that are vectorized along the rows of the image. pool_strips.h has the loops, and
// calls the classes in this file to compute maxima or sums. The gradient of max pooling is here
// too.
#include "cpu/pool_strips.h"

namespace stn::rows {
namespace {

// Calls body(x, count) for each SIMD vector in a row of `width` elements. `available` is the number
// of elements left in the tensor. Loading a partial vector is slow on some processors, so the last
// vector extends past the row's end if the tensor has room. The extra results are overwritten when
// the next row is processed.
template <class R, class F>
STN_INLINE void across_row(i64 width, i64 available, F body) {
  constexpr int L = kLanes<R>;
  for_each_vector<L>(available >= width + L ? ceil_div<i64>(width, L) * L : width, body);
}

// Computes max pooling in two stages. reduce_rows finds the maximum of each column of a window, and
// its position (flat pixel index). reduce_run then combines the columns, for one vector of outputs.
//
// A window's result must be its last NaN in memory order, or its first maximum if it has no NaN.
// The first stage visits the rows in memory order. The columns' maxima may come from different
// rows, so the second stage breaks ties by the smaller position. The position of a NaN is stored as
// ~position, so that the last NaN has the smallest stored position.
template <class T, bool Indexed>
class Maximum {
 public:
  using R = Compute<T>;
  using I = Index<R>;
  using V = Vec<R>;
  static constexpr I kNone = std::numeric_limits<I>::max();

  Maximum(const PoolParams& p, const PoolDirection& d, In input, Out output, Out indices)
      : d_(d),
        input_(static_cast<const T*>(input)),
        output_(static_cast<T*>(output)),
        argmax_(p, indices),
        total_(p.planes * d.from_plane() * d.channels) {}

  void resize(const StripPlan<R>& plan) {
    best_.resize(plan.rows * plan.width + plan.slack);
    if (!Indexed) return;
    where_.resize(plan.rows * plan.width + plan.slack);
    if (plan.width <= numbered_) return;
    numbered_ = plan.width;
    column_.resize(numbered_ + kLanes<R>);
    for (i64 i = 0, x = 0; i < numbered_; ++x) {
      for (i64 c = 0; c < d_.channels; ++c) *column_.at(i++) = I(x);
    }
  }

  STN_INLINE void reduce_rows(const StripPlan<R>& plan, const RowCursor& cursor, i64 r) {
    const i64 C = d_.channels, plane = cursor.plane * d_.from_plane() * C;
    const T* input = input_ + plane;
    R* best_row = best_.at(r * plan.width);
    const I* column = column_.at(0);
    I* where_row = Indexed ? where_.at(r * plan.width) : nullptr;
    for_each_batch(d_, cursor, plan.first, [&](const RowBatch& batch) STN_LAMBDA {
      const int rows = batch.count;
      const i64 available = rows ? total_ - plane - batch.position[rows - 1] * C : 0;
      across_row<R>(plan.width, available, [&](i64 x, i64 count) STN_LAMBDA {
        V best = splat<V>(lowest<T, R>());
        Vec<I> row = splat<Vec<I>>(rows ? I(batch.position[0]) : I(0));
        for (int k = 0; k < rows; ++k) {
          const V value = load<R>(input + batch.position[k] * C + x, count);
          const auto take = replaces_maximum(value, best);
          best = take ? value : best;
          row = take ? splat<Vec<I>>(I(batch.position[k])) : row;
        }
        Vec<I> where = Indexed ? wrapping_add(row, load<I>(column + x)) : row;
        where = best == best ? where : ~where;
        if (rows == 0) where = splat<Vec<I>>(kNone);
        if (!batch.starts) {
          const V before = load<R>(best_row + x);
          const auto take = replaces_maximum(best, before);
          best = take ? best : before;
          if constexpr (Indexed) where = take ? where : load<I>(where_row + x);
        }
        store(best_row + x, best);
        if constexpr (Indexed) store(where_row + x, where);
      });
    });
  }

  STN_INLINE void reduce_run(const typename StripPlan<R>::OutputRun& run, i64 target,
                             i64 count) const {
    V best = splat<V>(lowest<T, R>());
    Vec<I> where = splat<Vec<I>>(kNone);
    const auto consider = [&](V value, Vec<I> position, auto counts) STN_LAMBDA {
      const auto earlier = (value > best) | (~(value < best) & (position < where));
      const auto take = counts & (Indexed ? earlier : replaces_maximum(value, best));
      best = take ? value : best;
      where = take ? position : where;
    };
    if (run.wide) {
      const auto all = Vec<I>{} == 0;
      for (i64 x = 0; x < run.taps; x += kLanes<R>) {
        // The last vector may overlap the previous one, which does not change the maximum.
        const i64 at = run.base + smaller(x, run.taps - kLanes<R>);
        consider(load<R>(best_.at(at)), Indexed ? load<I>(where_.at(at)) : where, all);
      }
      for_each_constant<4>([&](auto level) STN_LAMBDA {
        using Partner = Swap<(1 << level) % kLanes<R>>;
        consider(shuffle<Partner>(best, best), shuffle<Partner>(where, where), all);
      });
    } else {
      for (i64 k = 0, at = run.base, step = d_.step[0] * d_.channels; k < run.taps;
           ++k, at += step) {
        consider(best_.taps(at, run.start), Indexed ? where_.taps(at, run.start) : where,
                 I(k) < run.count);
      }
    }
    store(output_ + target, best, count);
    if constexpr (Indexed) {
      argmax_.put(target, where == kNone ? splat<Vec<I>>(I(-1)) : (where < 0 ? ~where : where),
                  count);
    }
  }

 private:
  const PoolDirection& d_;
  const T* input_;
  T* output_;
  Indices argmax_;
  i64 total_;
  Strip<R> best_;
  Strip<I> where_;
  Strip<I> column_;  // the column index of each element in a row
  i64 numbered_ = 0;
};

// Computes average pooling or its gradient. The forward pass sums each window and divides the sum
// by the window's divisor (usually its number of pixels). The backward pass sums the gradients of
// all windows that cover an input pixel, each divided by that window's divisor.
template <class T, bool Forward>
class Sum {
 public:
  using R = Compute<T>;
  using V = Vec<R>;
  static constexpr int L = kLanes<R>;

  Sum(const PoolParams& p, const PoolDirection& d, In input, Out output)
      : d_(d),
        input_(static_cast<const T*>(input)),
        output_(static_cast<T*>(output)),
        total_(p.planes * d.from_plane() * d.channels) {}

  void resize(const StripPlan<R>& plan) {
    sum_.resize(plan.rows * plan.width + plan.slack);
    factor_.resize(larger(plan.rows * plan.outputs, plan.width) + L);
    if (Forward || plan.left == left_) return;
    left_ = plan.left;
    for (i64 x = 0; x < plan.width; ++x)
      *factor_.at(x) = 1 / R(d_.x.divisor(plan.first + x / d_.channels));
  }

  STN_INLINE void reduce_rows(const StripPlan<R>& plan, const RowCursor& cursor, i64 r) {
    const i64 C = d_.channels, plane = cursor.plane * d_.from_plane() * C;
    const T* input = input_ + plane;
    R* sum_row = sum_.at(r * plan.width);
    R* factor = factor_.at(Forward ? r * plan.outputs : 0);
    for_each_batch(d_, cursor, plan.first, [&](const RowBatch& batch) STN_LAMBDA {
      const int rows = batch.count;
      R weight[RowBatch::kMaxBatchRows];
      for (int k = 0; !Forward && k < rows; ++k) {
        weight[k] = 1 / R(d_.y.divisor(batch.y[k]) * d_.z.divisor(batch.z[k]));
      }
      const i64 available = rows ? total_ - plane - batch.position[rows - 1] * C : 0;
      across_row<R>(plan.width, available, [&](i64 x, i64 count) STN_LAMBDA {
        V sum{};
        for (int k = 0; k < rows; ++k) {
          const V value = load<R>(input + batch.position[k] * C + x, count);
          sum = Forward ? sum + value : mul_add(value, splat<V>(weight[k]), sum);
        }
        if (!Forward) sum *= load<R>(factor + x);
        store(sum_row + x, batch.starts ? sum : sum + load<R>(sum_row + x));
      });
    });
    if (Forward) {
      const V divisor = splat<V>(R(d_.y.divisor(cursor.y) * d_.z.divisor(cursor.z)));
      for (i64 x = 0, outputs = plan.outputs; x < outputs; x += L) store(factor + x, divisor);
    }
  }

  STN_INLINE void reduce_run(const typename StripPlan<R>::OutputRun& run, i64 target,
                             i64 count) const {
    V sum{};
    if (run.wide) {
      for_each_vector<L>(
          run.taps, [&](i64 x, i64 n) STN_LAMBDA { sum += load<R>(sum_.at(run.base + x), n); });
      sum = splat<V>(sum_lanes(sum));
    } else {
      for (i64 k = 0; k < run.taps; ++k) {
        sum =
            Index<R>(k) < run.count ? sum + sum_.taps(run.base + k * d_.channels, run.start) : sum;
      }
    }
    if (Forward) sum /= run.divisor * load<R>(factor_.at(run.output));
    store(output_ + target, sum, count);
  }

 private:
  const PoolDirection& d_;
  const T* input_;
  T* output_;
  i64 total_;
  Strip<R> sum_;
  // A pooling window's sum is divided by (x divisor * y divisor * z divisor), where each divisor is
  // usually the window's length along that axis. In the forward pass, `factor_` holds
  // (y divisor * z divisor) for each output. In the backward pass, it holds (1 / x divisor) for
  // each column.
  Strip<R> factor_;
  i64 left_ = -1;
};

template <bool Forward>
void average(const PoolParams& p, In input, Out output) {
  const PoolDirection d(p, Forward ? Spans::kWindows : Spans::kCoveringOutputs);
  with_float(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    pool_in_strips<Compute<T>>(p, d, Forward, [&] { return Sum<T, Forward>(p, d, input, output); });
  });
}

// Computes the gradient of max pooling. The input's gradient is cut into slices ("bands") that fit
// in the cache. The cuts are along the outermost spatial axis whose size is greater than 1. Each
// task zeroes one band, and then adds the output gradients whose argmax lies in that band.
template <class T, class I>
void scatter_maxima(const PoolParams& p, const T* grad, const I* indices, T* input_grad) {
  using R = Compute<T>;
  const Window& w = p.axis[p.axis[2].in > 1 ? 2 : p.axis[1].in > 1 ? 1 : 0];
  const i64 C = p.channels, inputs = in_plane(p), outputs = out_plane(p), layer = inputs / w.in;
  // A band is a slice of the input along axis `w`. The outputs whose pooling windows overlap a band
  // must be contiguous in memory. They are contiguous only if every spatial axis with a larger
  // stride than `w` has an output size of 1. Otherwise, treat the whole image as a single band.
  const bool layered =
      &w == &p.axis[2] || (p.axis[2].out == 1 && (&w == &p.axis[1] || p.axis[1].out == 1));
  const i64 thickness = layered ? larger(8 * ceil_div(w.in, w.out), 16384 / (layer * C)) : w.in;
  const i64 bands = ceil_div(w.in, thickness);
  parallel_for(p.planes * bands, pool_threads(p), [&](i64 begin, i64 end) {
    Scratch<R> scratch(kIsHalf<T> ? smaller(thickness, w.in) * layer * C : 0);
    for (i64 task = begin; task < end; ++task) {
      i64 plane = task, start = 0, size = inputs, first = 0, stop = outputs;
      if (bands > 1) {
        plane = task / bands;
        const i64 top = task % bands * thickness, bottom = smaller(top + thickness, w.in);
        const Span<i64> last = windows_over(w, bottom - 1);
        start = top * layer;
        size = (bottom - top) * layer;
        first = windows_over(w, top).first * (outputs / w.out);
        stop = (last.first + last.count) * (outputs / w.out);
      }
      T* result = input_grad + (plane * inputs + start) * C;
      R* sum = kIsHalf<T> ? scratch.data() : reinterpret_cast<R*>(result);
      memset(sum, 0, size * C * sizeof(R));
      const T* g = grad + plane * outputs * C;
      const I* where = indices + plane * outputs * C;
      for (i64 c = 0, step = C; c < step; ++c) {
        for (i64 o = first * step + c; o < stop * step; o += step) {
          const u64 at = u64(where[o]) - u64(start);
          if (at < u64(size)) sum[at * step + c] += read<R>(g + o);
        }
      }
      if (kIsHalf<T>) convert_all<R>(result, sum, size * C);
    }
  });
}

}  // namespace

void max_pool(const PoolParams& p, In input, Out output, Out indices) {
  const PoolDirection d(p, Spans::kWindows);
  with_any_dtype(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (!std::is_same_v<T, i64>) {
      using R = Compute<T>;
      if (p.index_bytes)
        pool_in_strips<R>(p, d, true,
                          [&] { return Maximum<T, true>(p, d, input, output, indices); });
      else
        pool_in_strips<R>(p, d, true,
                          [&] { return Maximum<T, false>(p, d, input, output, indices); });
    }
  });
}

void max_pool_grad(const PoolParams& p, In grad, In indices, Out input_grad) {
  with_float(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const auto scatter = [&](auto index) {
      scatter_maxima(p, static_cast<const T*>(grad), static_cast<const decltype(index)*>(indices),
                     static_cast<T*>(input_grad));
    };
    if (p.index_bytes == 2)
      scatter(i16{});
    else if (p.index_bytes == 4)
      scatter(i32{});
    else
      scatter(i64{});
  });
}

void avg_pool(const PoolParams& p, In input, Out output) { average<true>(p, input, output); }

void avg_pool_grad(const PoolParams& p, In grad, Out input_grad) {
  average<false>(p, grad, input_grad);
}

}  // namespace stn::rows
