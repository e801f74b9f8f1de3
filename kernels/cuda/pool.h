// Code that the pooling kernels share. In both the forward and the backward pass, the thread that
// writes a pixel loops over all pixels that this pixel depends on. The kernels therefore need no
// atomics, and the order of each sum is fixed.
//
// A span is the range of pixels along one axis that are read to compute one written pixel. The
// pixels in a span are called its members. A team is a group of threads that divide one large
// pooling window among themselves. The compile-time options are:
//
//   kDType, kRank           the dtype, and the number of spatial axes that the kernel indexes
//   kPlanar                 whether PoolParams::channels is 1, so channels are not interleaved
//   kRun                    the number of consecutive pixels in an input row that always lie in the
//                           same windows, and are accessed as one vector. Input sizes and indices
//                           along axis 0 count such groups instead of single pixels.
//   kKernel(a), kStride(a)  the window's size and stride along axis a. The value -1 means that they
//                           are read from `Window` at run time.
//   kDilated                whether any dilation is above 1
//   kBound(a)               the largest span size along axis a. It is 0 if the loop over a span is
//                           too long to unroll.
//   kFull                   whether all spans have the same size, and all windows lie inside the
//                           input
//   kTeam(a)                the number of threads in a team along axis a
//   kTeamApart              the distance in threadIdx.x between consecutive threads of a team
#pragma once

#include "common/window.h"
#include "cuda/bundle.h"

namespace stn {

struct PoolLayout {
  // The number of bundles that the launch processes in parallel. A bundle is a group of elements of
  // the result that one thread writes together.
  i64 bundles;
  // The number of planes (channels or images) that the launch processes in parallel. The tensor may
  // have more planes, so a thread that finishes its work in plane i continues in plane i + planes.
  // If several threads share each pooling window, all planes are processed in parallel.
  i64 planes;
  Divisor vectors;  // the number of bundles that the channels of one pixel are divided into
  Divisor size[3];
};

STN_INLINE Window with_constants(Window w, int a) {
  if (a >= kRank) return {1, 1, 1, 1, 0, 1};
  if (kKernel(a) >= 0) w.kernel = kKernel(a);
  if (kStride(a) >= 0) w.stride = kStride(a);
  if (!kDilated) w.dilation = 1;
  return w;
}

STN_INLINE int team_size() { return kTeam(0) * kTeam(1) * kTeam(2); }

// The pixel that this thread writes. In the forward pass, it is an output pixel, and the thread
// reads that pixel's pooling window. In the backward pass, it is an input pixel, and the thread
// reads the output gradients of all windows that contain that pixel.
template <bool Forward>
struct Pixel {
  PoolParams p;
  I at[3];
  // The pixel's offset in its plane. In the backward pass, a thread writes kRun adjacent pixels,
  // and this is the offset of the first one.
  I position;
  Span<I> span[3];
  // `source` locates the start of the plane that is read. `target` locates the written pixel.
  Bundle source, target;
  bool writes;

  STN_INLINE Pixel(const PoolParams& params, const PoolLayout& layout) : p(params) {
    const int thread = threadIdx.x;
    index_in_team_ = thread / kTeamApart % team_size();
    const I number = block_number() * (kThreads / team_size()) +
                     thread / (kTeamApart * team_size()) * kTeamApart + thread % kTeamApart;
    writes = index_in_team_ == 0 && number < I(layout.bundles);

    // A thread beyond the end of the tensor computes the last pixel again, without writing it. It
    // can't exit early, because every thread of the block must call exchange().
    I rest = smaller(number, I(layout.bundles) - 1);
    const I channel = kPlanar ? 0 : take_digit(rest, layout.vectors) * (kAdjacent ? kVector : 1);
    I from_plane = Forward ? kRun : 1, to_plane = Forward ? 1 : kRun;
    position = 0;
    STN_UNROLL
    for (int a = 0; a < 3; ++a) {
      const Window w = p.axis[a] = with_constants(params.axis[a], a);
      at[a] = a < kRank ? take_digit(rest, layout.size[a]) : 0;
      span[a] = span_of(w, a);
      position += at[a] * to_plane;
      from_plane *= from_size(a);
      to_plane *= I(Forward ? w.out : w.in);
    }
    const I plane = rest * planes_per_bundle(), left = I(p.planes) - plane;
    source = {plane * from_plane * channels() + channel, from_plane * channels(), left};
    target = {(plane * to_plane + position) * channels() + channel, to_plane * channels(), left};
  }

  // Advances `source` and `target` by `layout.planes` planes (channels or images), and returns
  // false if no planes remain. The pixel's position within the plane stays the same. This avoids
  // repeating the index arithmetic, which is most of a thread's work.
  STN_INLINE bool next(const PoolLayout& layout) {
    if (team_size() > 1 || target.count <= I(layout.planes)) return false;
    source.skip(I(layout.planes));
    target.skip(I(layout.planes));
    return true;
  }

  STN_INLINE I position_of(I x, I y, I z) const {
    return ((z * from_size(1) + y) * from_size(0) + x) * (Forward ? kRun : 1);
  }

  template <class T>
  STN_INLINE Values<T> load(In tensor, int dtype, I place) const {
    return source.template load<T>(tensor, dtype, place * channels());
  }

  template <class T>
  STN_INLINE void load_run(In input, I place, Values<T>* values) const {
    source.load_runs(input, kDType, place * channels(), kRun, values);
  }

  // Calls visit(x, y, z, is_valid) for each pixel that this thread must read, in memory order. An
  // unrolled loop has a fixed length, so it may make extra calls with is_valid = false. The
  // position (x, y, z) in those calls is still safe to read, so `visit` can load without a branch.
  template <class F>
  STN_INLINE void for_each_member(F visit) const {
    along<2>([&](I z, bool in_z) {
      along<1>([&](I y, bool in_y) {
        along<0>([&](I x, bool in_x) { visit(x, y, z, in_x && in_y && in_z); });
      });
    });
  }

  STN_INLINE R divisor(I x, I y, I z) const {
    if (kFull) {
      return R(p.divisor ? p.divisor
                         : kRun * p.axis[0].kernel * p.axis[1].kernel * p.axis[2].kernel);
    }
    const I along_x = divisor_of(p, 0, x) * (p.divisor ? 1 : kRun);
    return R(along_x) * R(divisor_of(p, 1, y)) * R(divisor_of(p, 2, z));
  }

 private:
  STN_INLINE Span<I> span_of(const Window& w, int a) const {
    if (!kFull) return Forward ? window_of(w, at[a]) : windows_over(w, at[a]);
    if (Forward) return {at[a] * I(w.stride), I(w.kernel)};
    return {w.out == 1 ? 0 : at[a] / I(w.stride), 1};
  }

  STN_INLINE I channels() const { return kPlanar ? 1 : I(p.channels); }
  STN_INLINE I from_size(int a) const { return I(Forward ? p.axis[a].in : p.axis[a].out); }

  template <int A, class F>
  STN_INLINE void along(F visit) const {
    const I step = Forward ? I(p.axis[A].dilation) : 1;
    if (kBound(A) > 0) {
      STN_UNROLL
      for (int k = 0; k < kBound(A); ++k) {
        const bool is_valid = kFull || k < span[A].count;
        visit(is_valid ? span[A].first + k * step : 0, is_valid);
      }
      return;
    }
    const int inner = A == 0 ? 1 : A == 1 ? kTeam(0) : kTeam(0) * kTeam(1);
#pragma unroll(A > 0 ? 1 : (kVector > 1 ? 4 : 8) / (kRun > 2 ? 4 : kRun))
    for (I k = index_in_team_ / inner % kTeam(A); k < span[A].count; k += kTeam(A)) {
      visit(span[A].first + k * step, true);
    }
  }

  int index_in_team_;
};

}  // namespace stn
