// Fixed-point sums. Their terms are integers, so the result doesn't depend on the order of
// addition.
//
// The gradients of each channel of each image are scaled by a power of two that puts the largest
// finite gradient just below 2^bits. The Python code that launches the kernel chooses `bits` so
// that no sum can overflow.
//
// Each sum is stored in one or two 64-bit integers. The two lowest bits of the first integer are
// flags for +infinity and -infinity, and the higher bits hold the value. A NaN sets both flags,
// because the sum of both infinities is NaN.
//
// The kernel is compiled with this option:
//
//   kWords  the number of 64-bit integers per sum. If it is 2, the second integer holds the
//           rounding error of the first.
#pragma once

#include "cuda/elements.h"

namespace stn {

constexpr int kFractionBits = sizeof(R) == 4 ? 23 : 52;
constexpr int kExponentBias = sizeof(R) == 4 ? 127 : 1023;
constexpr u64 kPlusInfinity = 1, kMinusInfinity = 2;

// Returns the biased exponent of x, or 0 if x isn't finite.
STN_INLINE u32 exponent_of(float x) { return x - x == 0 ? bit_cast<u32>(x) << 1 >> 24 : 0; }
STN_INLINE u32 exponent_of(double x) { return x - x == 0 ? u32(bit_cast<u64>(x) << 1 >> 53) : 0; }

STN_INLINE R power_of_two(int exponent) {
  const u64 bits = u64(exponent + kExponentBias) << kFractionBits;
  return sizeof(R) == 4 ? R(bit_cast<float>(u32(bits))) : R(bit_cast<double>(bits));
}

// Returns x * 2^exponent. It multiplies twice, because 2^exponent itself may not fit in R.
STN_INLINE R times_power_of_two(R x, int exponent) {
  return x * power_of_two(exponent / 2) * power_of_two(exponent - exponent / 2);
}

class FixedPoint {
 public:
  // `peak` is the maximum of exponent_of() over the output gradients of one channel of one image.
  STN_INLINE FixedPoint(u32 peak, i64 bits)
      : exponent_(int(bits) - (int(peak) - kExponentBias + 1)), second_bits_(int(bits) - 2) {}

  STN_INLINE R scaled(R grad) const { return times_power_of_two(grad, exponent_); }

  // Atomically adds `term` to the fixed-point number at `sum`. The term must already be scaled: it
  // must be a weighted sum of results of scaled(), where the weights come from the interpolation.
  STN_INLINE void add(u64* sum, R term) const {
    if (term - term != 0) {
      atomicOr(sum, (term < 0 ? 0 : kPlusInfinity) | (term > 0 ? 0 : kMinusInfinity));
      return;
    }
    const R whole = round_even(term);
    atomicAdd(sum, u64(i64(whole)) << 2);
    if (kWords == 2) {
      atomicAdd(sum + 1, u64(i64(round_even((term - whole) * power_of_two(second_bits_)))));
    }
  }

  STN_INLINE R value(const i64* sum) const {
    R total = R(sum[0] >> 2);
    if (kWords == 2) total += R(sum[1]) * power_of_two(-second_bits_);
    total = times_power_of_two(total, -exponent_);
    const R infinity = R(bit_cast<float>(0x7f800000));
    return (sum[0] & 3) == 0 ? total
                             : (sum[0] & kPlusInfinity ? infinity : R(0)) -
                                   (sum[0] & kMinusInfinity ? infinity : R(0));
  }

 private:
  int exponent_, second_bits_;
};

}  // namespace stn
