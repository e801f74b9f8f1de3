// Dual numbers for forward-mode differentiation. A dual number holds a value and its derivative
// (`slope`), so the same code computes both a formula and its gradient.
#pragma once

#include "common/portable.h"

namespace stn {

// On CUDA, use sinpif and cospif, which need no stack memory. sinf and cosf keep a table on the
// stack to handle very large angles.
#ifdef __CUDACC__
STN_INLINE float sine(float x) { return sinpif(x * 0.318309886f); }
STN_INLINE float cosine(float x) { return cospif(x * 0.318309886f); }
#else
STN_INLINE float sine(float x) { return sinf(x); }
STN_INLINE float cosine(float x) { return cosf(x); }
#endif
STN_INLINE double sine(double x) { return sin(x); }
STN_INLINE double cosine(double x) { return cos(x); }

template <class R>
struct Dual {
  R value, slope;

  STN_INLINE Dual(double x = 0) : value(R(x)), slope(0) {}
  STN_INLINE Dual(R x, R dx) : value(x), slope(dx) {}

  friend STN_INLINE Dual operator+(Dual a, Dual b) {
    return {a.value + b.value, a.slope + b.slope};
  }
  friend STN_INLINE Dual operator-(Dual a, Dual b) {
    return {a.value - b.value, a.slope - b.slope};
  }
  friend STN_INLINE Dual operator*(Dual a, Dual b) {
    return {a.value * b.value, a.slope * b.value + a.value * b.slope};
  }
  friend STN_INLINE Dual operator/(Dual a, Dual b) {
    const R ratio = a.value / b.value;
    return {ratio, (a.slope - ratio * b.slope) / b.value};
  }

  STN_INLINE Dual squared() const { return *this * *this; }
  STN_INLINE Dual sin() const { return {sine(value), slope * cosine(value)}; }
  STN_INLINE Dual cos() const { return {cosine(value), -slope * sine(value)}; }
  STN_INLINE Dual exp() const { return {R(::exp(value)), slope * R(::exp(value))}; }
  STN_INLINE Dual log() const { return {R(::log(value)), slope / value}; }
  STN_INLINE Dual root() const { return {R(::sqrt(value)), slope / (2 * R(::sqrt(value)))}; }
  // Returns max(*this, low). A NaN stays NaN.
  STN_INLINE Dual at_least(double low) const { return value < R(low) ? Dual(low) : *this; }
};

}  // namespace stn
