// Index arithmetic for padding along one axis: which input element an output element reads, and
// which output elements read a given input element.
//
// The integer type I must be able to hold `out + |before| + 4 * in`. Here `in` and `out` are the
// lengths of the input and the output, and `before` is the amount of padding at the start.
#pragma once

#include "common/params.h"

namespace stn {

// Returns a modulo b. Unlike a % b, the result is never negative.
template <class I>
STN_INLINE I modulo(I a, I b) {
  const I rest = a % b;
  return rest < 0 ? rest + b : rest;
}

// With reflect, symmetric or circular padding, the output is periodic. Returns the length of one
// period, for an input of length `in`.
template <class I>
STN_INLINE I period_of(int padding, I in) {
  if (padding == kCircular) return in;
  return padding == kReflect ? larger<I>(2 * in - 2, 1) : 2 * in;
}

// With reflect or symmetric padding, the output is periodic. Each period holds the input followed
// by a reversed copy of the input. Returns the position within a period at which the reversed copy
// holds input element i. The same formula maps that position back to i.
template <class I>
STN_INLINE I mirror_of(int padding, I period, I i) {
  return period - i - (padding == kSymmetric ? 1 : 0);
}

// Returns the index of the input element that output element o copies. Returns -1 if element o is
// filled with the constant padding value.
template <class I>
STN_INLINE I input_of(const MapAxis& axis, int padding, I o) {
  const I in = I(axis.in), i = o - I(axis.before);
  if (i >= 0 && i < in) return i;
  if (padding == kConstant) return -1;
  if (padding == kReplicate) return i < 0 ? 0 : in - 1;
  const I period = period_of(padding, in), phase = modulo(i, period);
  return phase < in ? phase : mirror_of(padding, period, phase);
}

// The indices of all outputs that read one input element. They form up to two arithmetic
// progressions with the same step.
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
