// Index arithmetic for pooling along one axis: which inputs a window covers, and which windows
// cover a given input.
//
// The integer type `I` must be able to hold both `in * out` and
// `in + 2 * padding + stride + extent`. Here, `in` and `out` are the input and output sizes, and
// `extent` is the size of the dilated window.
#pragma once

#include "common/params.h"

namespace stn {

template <class I>
struct Span {
  I first;
  I count;
};

// Divides a row of `from` elements into `into` equal parts, and returns the range of the elements
// that overlap part i.
template <class I>
STN_INLINE Span<I> proportional_span(I i, I from, I into) {
  const I first = i * from / into;
  return {first, ceil_div<I>((i + 1) * from, into) - first};
}

// Returns the input indices in the pooling window of output o, excluding padding. The result
// describes `count` indices that start at `first` and are `dilation` apart. The count may be 0.
template <class I>
STN_INLINE Span<I> window_of(const Window& w, I o) {
  if (w.kernel == 0) return proportional_span<I>(o, I(w.in), I(w.out));
  const I start = o * I(w.stride) - I(w.padding), dilation = I(w.dilation);
  if (dilation == 1) {
    const I first = larger<I>(start, 0);
    return {first, larger<I>(smaller<I>(start + I(w.kernel), I(w.in)) - first, 0)};
  }
  const I skipped = start < 0 ? ceil_div<I>(-start, dilation) : 0;
  const I first = start + skipped * dilation;
  if (first >= I(w.in)) return {0, 0};
  return {first, smaller<I>(I(w.kernel) - skipped, ceil_div<I>(I(w.in) - first, dilation))};
}

// Returns the range of outputs whose windows extend over input i. A dilated window in this range
// may still skip that input.
template <class I>
STN_INLINE Span<I> windows_over(const Window& w, I i) {
  if (w.kernel == 0) return proportional_span<I>(i, I(w.out), I(w.in));
  const I at = i + I(w.padding), reach = I((w.kernel - 1) * w.dilation);
  const I first = at > reach ? ceil_div<I>(at - reach, I(w.stride)) : 0;
  const I end = smaller<I>(at / I(w.stride) + 1, I(w.out));
  return {smaller<I>(first, end), larger<I>(end - first, 0)};
}

// Average pooling divides each window's sum by a divisor, which is normally the window's area or
// volume. This divisor is a product with one factor per axis. Returns the factor for axis `a` at
// output index `o`.
template <class I>
STN_INLINE I divisor_of(const PoolParams& p, int a, I o) {
  const Window& w = p.axis[a];
  if (p.divisor != 0) return a == 0 ? I(p.divisor) : 1;
  if (w.kernel == 0 || !p.count_padding) return window_of<I>(w, o).count;
  return smaller<I>(I(w.kernel), I(w.in + 2 * w.padding) - o * I(w.stride));
}

// Returns whether `value` replaces the running maximum `best`. If a window is visited in memory
// order, this rule selects the last NaN, or the first of the equal maxima if there is no NaN.
template <class V>
STN_INLINE auto replaces_maximum(V value, V best) {
  return (value > best) | (value != value);
}

}  // namespace stn
