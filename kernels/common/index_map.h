// Index arithmetic for padding along one axis: which input element an output element reads, and
// which output elements read a given input element.
//
// I is an integer type that can hold out + |before| + 4 * in.
#pragma once

#include "common/params.h"

namespace stn {

// Returns a modulo b. Unlike a % b, the result is never negative.
template <class I>
STN_INLINE I modulo(I a, I b) {
  const I rest = a % b;
  return rest < 0 ? rest + b : rest;
}

// Returns the number of outputs after which reflect, symmetric or circular padding repeats.
template <class I>
STN_INLINE I period_of(int padding, I in) {
  if (padding == kCircular) return in;
  return padding == kReflect ? larger<I>(2 * in - 2, 1) : 2 * in;
}

// With reflect or symmetric padding, the output repeats the input, first forward and then backward.
// Returns the position, within one such period, of the backward copy of input i. The same formula
// maps that position back to i.
template <class I>
STN_INLINE I mirror_of(int padding, I period, I i) {
  return period - i - (padding == kSymmetric ? 1 : 0);
}

// Returns the index of the input that output o reads, or -1 if the output is constant padding.
template <class I>
STN_INLINE I input_of(const MapAxis& axis, int padding, I o) {
  const I in = I(axis.in), i = o - I(axis.before);
  if (i >= 0 && i < in) return i;
  if (padding == kConstant) return -1;
  if (padding == kReplicate) return i < 0 ? 0 : in - 1;
  const I period = period_of(padding, in), phase = modulo(i, period);
  return phase < in ? phase : mirror_of(padding, period, phase);
}

// The indices of all outputs that read one input. They form up to two arithmetic progressions with
// the same step.
template <class I>
struct Readers {
  I first[2];
  I count[2];
  I step;

  STN_INLINE I size() const { return count[0] + count[1]; }
  STN_INLINE I operator[](I k) const {
    return k < count[0] ? first[0] + k * step : first[1] + (k - count[0]) * step;
  }
};

// Returns the indices of all outputs that read input i.
template <class I>
STN_INLINE Readers<I> readers_of(const MapAxis& axis, int padding, I i) {
  const I in = I(axis.in), out = I(axis.out), before = I(axis.before);
  const bool padded = before > 0 || out - before > in;
  if (!padded || padding == kConstant || padding == kReplicate) {
    const bool spreads = padded && padding == kReplicate;
    const I first = spreads && i == 0 ? 0 : larger<I>(i + before, 0);
    const I end = spreads && i == in - 1 ? out : smaller<I>(i + before + 1, out);
    return {{first, 0}, {larger<I>(end - first, 0), 0}, 1};
  }
  const I period = period_of(padding, in), mirror = mirror_of(padding, period, i);
  Readers<I> readers = {{modulo(i + before, period), 0}, {0, 0}, period};
  readers.count[0] = ceil_div(out - readers.first[0], period);
  if (padding != kCircular && mirror >= in && mirror < period) {
    readers.first[1] = modulo(mirror + before, period);
    readers.count[1] = ceil_div(out - readers.first[1], period);
  }
  return readers;
}

}  // namespace stn
