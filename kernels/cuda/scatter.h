// Adds each output point's gradient to the gradients of the input pixels that the point was
// interpolated from. The code uses as few atomic additions as it can.
//
// The buffer `sums` receives the image's gradient, and must start at zero. The compile-time option
// kWords selects its number format. If kWords is 0, `sums` holds floating-point values of type R.
// If kWords is above 0, each sum is a fixed-point number made of kWords 64-bit integers. In that
// case, find_peaks.cu must run before the kernel that includes this file, and from_fixed_point.cu
// must run after that kernel.
#pragma once

#include "cuda/fixed_point.h"
#include "cuda/stencil.h"

namespace stn {

// Returns whether neighboring threads merge their atomic additions. Neighboring threads process
// neighboring output points, and each point is interpolated from 2x2 input pixels per z slice. One
// thread's two right pixels are therefore usually the next thread's two left pixels. With merging,
// a thread passes its gradient terms for those pixels to the next thread. The next thread combines
// them with its own terms, so each shared pixel needs only one atomic addition.
STN_INLINE bool merges_neighbors() { return K == 2 && kPaired && kLanes == 1 && kVector == 1; }

class Scatter {
 public:
  STN_INLINE Scatter(const SampleParams& p, i64 bits, const u32* peaks, Out sums)
      : p_(p), bits_(bits), peaks_(peaks), sums_(sums) {}

  // Finds which input pixels this thread has in common with the next thread of the warp. Call it
  // before add(), whenever the thread moves to new output points. Every thread of the warp must
  // call both functions.
  STN_INLINE void prepare(const Stencil (&stencils)[kMostPoints]) {
    if (!merges_neighbors()) return;
    const int lane = threadIdx.x % kWarp;
    STN_UNROLL
    for (int i = 0; i < kPoints; ++i) {
      const Stencil& stencil = stencils[i];
      const I next = __shfl_sync(kAllLanes, stencil.tap_offset(0), (lane + 1) % kWarp);
      const I gap = next - stencil.tap_offset(1), row = I(p_.image_stride[1]);
      row_shift_[i] = lane == kWarp - 1 ? kNotAdjacent
                      : gap == 0        ? 0
                      : gap == row      ? 1
                      : gap == -row     ? -1
                                        : kNotAdjacent;
    }
  }

  // Adds the contribution of this thread's i-th output point to the gradient of image m. `g` holds
  // the output's gradient in the kVector channels that start at channel c.
  STN_INLINE void add(const Stencil& stencil, int i, I m, I c, const R* g) const {
    const i64 channel = image_offset(p_, m, c);
    if (kVector == 4)
      return add_fours(stencil, opaque(reinterpret_cast<float*>(sums_) + channel), g);

    const FixedPoint fixed(kWords ? read(peaks_ + peak_of(p_, m, c)) : 0, bits_);
    const R scaled = kWords ? fixed.scaled(g[0]) : g[0];
    R term[kTaps];
    STN_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      term[tap] = contributes(stencil, tap) ? stencil.tap_weight(tap) * scaled : R(0);
    }
    if constexpr (K == 2) {
      if (merges_neighbors()) pass_to_next_lane(term, row_shift_[i]);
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
  static constexpr int kNotAdjacent = 2;

  static STN_INLINE bool contributes(const Stencil& stencil, int tap) {
    return stencil.tap_weight(tap) != 0 && stencil.point.real;
  }

  // Adds four adjacent channels with one atomic instruction, which exists only for float32.
  static STN_INLINE void add_fours(const Stencil& stencil, float* sums, const R* g) {
    STN_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      const R w = stencil.tap_weight(tap);
      if (!contributes(stencil, tap)) continue;
      atomic_add_four(sums + stencil.tap_offset(tap), w * g[0], w * g[1], w * g[2], w * g[3]);
    }
  }

  // `term` holds the amounts that this thread will add to its input pixels. If the next thread adds
  // to one of the same pixels, this function moves the amount for that pixel to the next thread. In
  // the same way, it receives amounts from the previous thread. In each z slice, the order of the
  // four amounts is upper left, upper right, lower left, lower right.
  static STN_INLINE void pass_to_next_lane(R* term, int row_shift) {
    const int previous = (threadIdx.x + kWarp - 1) % kWarp;
    STN_UNROLL
    for (int slice = 0; slice < kTaps; slice += 4) {
      R &upper = term[slice + 1], &lower = term[slice + 3];
      const R for_upper = row_shift == 0 ? upper : row_shift == 1 ? lower : R(0);
      const R for_lower = row_shift == 0 ? lower : row_shift == -1 ? upper : R(0);
      upper = row_shift == 0 || row_shift == -1 ? R(0) : upper;
      lower = row_shift == 0 || row_shift == 1 ? R(0) : lower;
      term[slice] += __shfl_sync(kAllLanes, for_upper, previous);
      term[slice + 2] += __shfl_sync(kAllLanes, for_lower, previous);
    }
  }

  const SampleParams& p_;
  i64 bits_;
  const u32* peaks_;
  Out sums_;
  // Each output point reads a block of 2x2 input pixels. If the next thread's block starts in the
  // right column of this thread's block, this value says how many rows lower it starts (-1, 0 or
  // 1). Otherwise, and in the last thread of a warp, the value is kNotAdjacent.
  int row_shift_[kMostPoints];
};

}  // namespace stn
