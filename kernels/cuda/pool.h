// What the pooling kernels share. Forward and backward both gather: a pixel of the written tensor
// visits the pixels in its three spans, so there are no atomics and the order never varies.
//
//   kDType, kRank           the dtype, and the axes that aren't trivial
//   kPlanar                 whether p.channels is 1
//   kRun                    neighbors in a row of the input that always share their windows, and
//                           move as one vector. Axis 0 counts the input in such runs.
//   kKernel(a), kStride(a)  as in Window, or -1 to leave it to run time
//   kDilated                whether any dilation is above 1
//   kBound(a)               the most members of a span, if they are few enough to unroll, or else 0
//   kFull                   whether every span has the same size, and every window is whole
//   kTeam(a)                threads that share a large window along each axis
//   kTeamApart              how far apart in the block they are
#pragma once

#include "common/window.h"
#include "cuda/bundle.h"

namespace stn {

struct PoolLayout {
  i64 bundles;      // of the written tensor's first `planes` planes
  i64 planes;       // that the grid covers at once; all of them if there are teams
  Divisor vectors;  // of a pixel's channels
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

// A thread's pixel of the written tensor. Forward, it reads its window; backward, the windows that
// it lies in.
template <bool Forward>
struct Pixel {
  PoolParams p;
  I at[3];
  I position;  // in its plane; backward, of the first in its run
  Span<I> span[3];
  Bundle source, target;  // at the start of the plane that it reads, and at the pixel itself
  bool writes;

  STN_INLINE Pixel(const PoolParams& params, const PoolLayout& layout) : p(params) {
    const int thread = threadIdx.x;
    member_ = thread / kTeamApart % team_size();
    const I number = block_number() * (kThreads / team_size()) +
                     thread / (kTeamApart * team_size()) * kTeamApart + thread % kTeamApart;
    writes = member_ == 0 && number < I(layout.bundles);

    // Spare threads repeat the last pixel, because a team's exchanges need the whole block.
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

  // Moves to the same place in later planes, if there are any. What the thread has worked out for
  // this place, which is most of its work, the compiler keeps.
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

  // Calls visit(x, y, z, counts) for this thread's members of the spans, in memory order. Unrolled
  // loops also make calls that don't count, at a safe place, so that their loads need no branch.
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
        const bool counts = kFull || k < span[A].count;
        visit(counts ? span[A].first + k * step : 0, counts);
      }
      return;
    }
    const int inner = A == 0 ? 1 : A == 1 ? kTeam(0) : kTeam(0) * kTeam(1);
#pragma unroll(A > 0 ? 1 : (kVector > 1 ? 4 : 8) / (kRun > 2 ? 4 : kRun))
    for (I k = member_ / inner % kTeam(A); k < span[A].count; k += kTeam(A)) {
      visit(span[A].first + k * step, true);
    }
  }

  int member_;
};

}  // namespace stn
