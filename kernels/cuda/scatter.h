// Adding each point's share of a gradient to the pixels that it read, with few atomics.
//
// `sums` starts at zero and is laid out as the image's gradient. It holds R if kWords is 0, and
// otherwise fixed-point numbers, for which find_peaks.cu runs before and from_fixed_point.cu after.
#pragma once

#include "cuda/fixed_point.h"
#include "cuda/stencil.h"

namespace stn {

// Neighboring lanes hold neighboring points, so a lane's right-hand taps are mostly the next
// one's left-hand taps. It hands those terms over, and one atomic adds both.
STN_INLINE bool hands_over() { return K == 2 && kPaired && kLanes == 1 && kVector == 1; }

class Scatter {
 public:
  STN_INLINE Scatter(const SampleParams& p, i64 bits, const u32* peaks, Out sums)
      : p_(p), bits_(bits), peaks_(peaks), sums_(sums) {}

  // Before each step's channels. The whole warp must call this and `add`.
  STN_INLINE void prepare(const Stencil (&stencils)[kMostPoints]) {
    if (!hands_over()) return;
    const int lane = threadIdx.x % kWarp;
    STN_UNROLL
    for (int i = 0; i < kPoints; ++i) {
      const Stencil& stencil = stencils[i];
      const I next = __shfl_sync(kAllLanes, stencil.tap_offset(0), (lane + 1) % kWarp);
      const I gap = next - stencil.tap_offset(1), row = I(p_.image_stride[1]);
      drop_[i] = lane == kWarp - 1 ? kApart
                 : gap == 0        ? 0
                 : gap == row      ? 1
                 : gap == -row     ? -1
                                   : kApart;
    }
  }

  // `g` is the gradient of point i in the kVector channels from c on.
  STN_INLINE void add(const Stencil& stencil, int i, I n, I c, const R* g) const {
    const i64 channel = image_offset(p_, n, c);
    if (kVector == 4)
      return add_fours(stencil, opaque(reinterpret_cast<float*>(sums_) + channel), g);

    const FixedPoint fixed(kWords ? read(peaks_ + peak_of(p_, n, c)) : 0, bits_);
    const R scaled = kWords ? fixed.scaled(g[0]) : g[0];
    R term[kTaps];
    STN_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      term[tap] = counts(stencil, tap) ? stencil.tap_weight(tap) * scaled : R(0);
    }
    if constexpr (K == 2) {
      if (hands_over()) hand_over(term, drop_[i]);
    }

    R* const floats = opaque(reinterpret_cast<R*>(sums_) + channel);
    u64* const words = opaque(reinterpret_cast<u64*>(sums_) + channel * kWords);
    STN_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      if (term[tap] == 0) continue;
      if (kWords) {
        fixed.add(words + i64(stencil.tap_offset(tap)) * kWords, term[tap]);
      } else {
        atomicAdd(floats + stencil.tap_offset(tap), term[tap]);
      }
    }
  }

 private:
  static constexpr int kApart = 2;

  static STN_INLINE bool counts(const Stencil& stencil, int tap) {
    return stencil.tap_weight(tap) != 0 && stencil.point.real;
  }

  // Four adjacent channels in one atomic, which only float32 has.
  static STN_INLINE void add_fours(const Stencil& stencil, float* sums, const R* g) {
    STN_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      const R w = stencil.tap_weight(tap);
      if (!counts(stencil, tap)) continue;
      atomic_add_four(sums + stencil.tap_offset(tap), w * g[0], w * g[1], w * g[2], w * g[3]);
    }
  }

  // Each slice's taps are upper left, upper right, lower left and lower right.
  static STN_INLINE void hand_over(R* term, int drop) {
    const int previous = (threadIdx.x + kWarp - 1) % kWarp;
    STN_UNROLL
    for (int slice = 0; slice < kTaps; slice += 4) {
      R &upper = term[slice + 1], &lower = term[slice + 3];
      const R for_upper = drop == 0 ? upper : drop == 1 ? lower : R(0);
      const R for_lower = drop == 0 ? lower : drop == -1 ? upper : R(0);
      upper = drop == 0 || drop == -1 ? R(0) : upper;
      lower = drop == 0 || drop == 1 ? R(0) : lower;
      term[slice] += __shfl_sync(kAllLanes, for_upper, previous);
      term[slice + 2] += __shfl_sync(kAllLanes, for_lower, previous);
    }
  }

  const SampleParams& p_;
  i64 bits_;
  const u32* peaks_;
  Out sums_;
  int drop_[kMostPoints];  // how many rows lower the next lane's taps lie, or kApart
};

}  // namespace stn
