// Code that the sampler's kernels share. A tap is an input pixel that the interpolation reads, and
// a stencil holds the offsets and weights of all the taps of one output point.
//
//   kDType, kPadding(a)  as in SampleParams
//   kIndexed             whether an index tensor selects the input image for each output image
//   kFilled              whether the fill value (the constant outside the image) is nonzero
//   kPaired              whether to use find_pair, which takes half the instructions of find_taps
//   kUnitStride          whether the image's x stride is 1, so that neighboring taps share their
//                        address computation
//   kVector              the number of adjacent channels in one access
//   kChannels            the number of channels if it is small enough to unroll, and otherwise 0
//   kBlocks              the number of blocks that a multiprocessor must hold at once, which limits
//                        the registers per thread
#pragma once

#include "cuda/sources.h"

namespace stn {

constexpr int kTaps = D == 2 ? K * K : K * K * K;
constexpr int kChannelsInFlight = kTaps <= 4 ? 4 : kTaps <= 8 ? 2 : 1;

// A point reads K^D input pixels, numbered with x varying fastest. This function returns the index
// of pixel number `tap` along axis a, from 0 to K - 1.
STN_INLINE int axis_tap(int tap, int a) {
  return (a == 0 ? tap : a == 1 ? tap / K : tap / K / K) % K;
}

STN_INLINE R fill_of(const SampleParams& p) { return kFilled ? R(p.fill) : R(0); }

struct Stencil {
  Point point;
  R pixel[D];
  Taps<R, K> taps[D];
  R weight[D][K], slope[D][K];
  I offset[D][K];

  STN_INLINE I tap_offset(int tap) const {
    I sum = 0;
    STN_UNROLL
    for (int a = D - 1; a >= 0; --a) sum += offset[a][axis_tap(tap, a)];
    return sum;
  }

  STN_INLINE R tap_weight(int tap) const {
    R product = weight[0][axis_tap(tap, 0)];
    STN_UNROLL
    for (int a = 1; a < D; ++a) product *= weight[a][axis_tap(tap, a)];
    return product;
  }

  // Loads all the input pixels that this point reads, in kVector adjacent channels.
  STN_INLINE void fetch(In channel, R (&value)[kMostValues][kTaps]) const {
    STN_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      const Values<R> found = load<R>(channel, kDType, tap_offset(tap), kVector);
      STN_UNROLL
      for (int v = 0; v < kVector; ++v) value[v][tap] = found.at[v];
    }
  }
};

// The tile (rectangle of output points) that this block processes, with the grid or matrix that
// gives the points' input coordinates. Every thread of the block must call the constructor.
struct Sampler : Tile {
  Matrix<R, D> matrix;

  STN_INLINE Sampler(const SampleParams& p, const Tiling& t, In source)
      : Tile(p.source, t), p_(p), source_(source_item(p.source, source, item)) {
    if (kKind >= kAffine) matrix = load_matrix(p.source, source_);
  }

  // Finds the input pixels and weights for this thread's kPoints output points, which all lie in
  // the output row `row + y`. Here `y` is the thread's row offset, a member of Tile.
  STN_INLINE void find(I row, Stencil (&stencils)[kMostPoints]) const {
    Values<R> entry[kMostPoints];
    STN_UNROLL
    for (int i = 0; i < kPoints; ++i) {
      stencils[i].point = point(row, i);
      if (kKind < kAffine) entry[i] = load_grid(p_.source, source_, stencils[i].point);
    }
    STN_UNROLL
    for (int i = 0; i < kPoints; ++i) {
      Stencil& stencil = stencils[i];
      if (kKind == kAffine) matrix.affine(stencil.point.position, stencil.pixel);
      if (kKind == kProjective) matrix.projective(stencil.point.position, stencil.pixel);
      STN_UNROLL
      for (int a = 0; a < D; ++a) {
        const Axis<R> axis = {R(p_.image_size[a]), kPadding(a)};
        if (kKind < kAffine) stencil.pixel[a] = to_pixel(entry[i].at[a], stencil.point, a, axis);
        find_along(stencil, a, axis);
      }
    }
  }

 private:
  STN_INLINE R to_pixel(R entry, const Point& point, int a, const Axis<R>& axis) const {
    const SourceParams& source = p_.source;
    const R shift =
        kKind == kOffsets ? point.position[a] + output_center<R>(source, a) : R(source.shift[a]);
    if (K == 1 && kKind != kOffsets) entry = rounded_like_torch(entry, shift);
    return grid_to_pixel(entry, R(source.scale[a]), shift, axis);
  }

  STN_INLINE void find_along(Stencil& stencil, int a, const Axis<R>& axis) const {
    Taps<R, K>& taps = stencil.taps[a];
    taps = taps_at(stencil.pixel[a], axis);
    const I stride = a == 0 && kUnitStride ? 1 : I(p_.image_stride[a]);
    STN_UNROLL
    for (int k = 0; k < K; ++k) {
      stencil.weight[a][k] = taps.weight[k];
      stencil.slope[a][k] = taps.slope[k];
      stencil.offset[a][k] = (kPaired ? I(taps.index[0]) + k : I(taps.index[k])) * stride;
    }
  }

  template <int N = K>
  static STN_INLINE Taps<R, N> taps_at(R x, const Axis<R>& axis) {
    if constexpr (N == 2) {
      if (kPaired) return find_pair(x, axis);
    }
    return find_taps<N>(x, axis);
  }

  const SampleParams& p_;
  In source_;
};

// Returns the batch index of the input image from which output n is sampled. `index` is read only
// if kIndexed is set.
STN_INLINE I image_of(const SampleParams& p, const i64* index, I n) {
  if (kIndexed) return I(clamped_image(p, read(index + n)));
  return p.image_batch == 1 ? 0 : n;
}

// Returns the offset of channel c of image m.
STN_INLINE i64 image_offset(const SampleParams& p, I m, I c) {
  return m * p.image_batch_stride + c * p.image_channel_stride;
}

// Returns the index of channel c of image m in the array `peaks`. That array holds the
// floating-point exponent of each channel's largest gradient (see find_peaks.cu).
STN_INLINE i64 peak_of(const SampleParams& p, I m, I c) { return m * p.channels + c; }

STN_INLINE In image_channel(const SampleParams& p, In image, I m, I c) {
  return opaque(advance(image, kDType, image_offset(p, m, c)));
}

template <class Pointer>
STN_INLINE Pointer out_channel(const SampleParams& p, Pointer output, I n, I c) {
  return opaque(advance(output, kDType, n * p.out_batch_stride + c * p.out_channel_stride));
}

STN_INLINE I out_offset(const SampleParams& p, const Point& point) {
  return point.number * I(p.out_point_stride);
}

// Calls visit(c) for each group of kVector channels that this thread processes, where c is the
// group's first channel.
template <class F>
STN_INLINE void for_each_channel(const SampleParams& p, const Tiling& t, const Tile& tile,
                                 F visit) {
  if (kChannels > 0) {
    STN_UNROLL
    for (int c = 0; c < kChannels; c += kVector) visit(c);
    return;
  }
  const I first = tile.group * I(t.channels);
  const I end = first + smaller(I(t.channels), I(p.channels) - first);
#pragma unroll(kVector > 1 ? 1 : kChannelsInFlight)
  for (I c = first + tile.lane * kVector; c < end; c += kLanes * kVector) visit(c);
}

}  // namespace stn
