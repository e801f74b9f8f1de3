// The sampler's fast path for linear mode in float32.
//
// The part of the image that a patch (a block of output tiles) reads is first copied into a buffer,
// the window, with a border of zeros around it. Clamping a coordinate to the window then replaces
// all bounds checks. Border and reflection padding first map the coordinate into the image. The
// window has one of two layouts, so that few loads fetch a point's taps (the pixels that it reads):
//
//   pairs      each row is interleaved with the next, so one 16-byte load fetches four taps
//   channels   a pixel's channels are adjacent, so one load fetches a tap for a vector of channels
//
// This path does not handle NaN or infinity. The general sampler takes over any tile that meets
// such a value, and any tile whose window would cost more time to copy than it saves.
#pragma once

#include "cpu/kernels.h"
#include "cpu/quads.h"
#include "cpu/stencil.h"

namespace stn {

// The settings of the fast path that samples from a window, which is a copy of an image region.
// They are chosen once per call, and all threads use them.
struct WindowPlan {
  bool usable = false;
  bool channel_layout = false;  // true for the "channels" layout, false for "pairs"
  bool patches = false;         // true for one window per patch of tiles, false for one per image
  bool mirrors = false;         // true if all axes use reflection padding, false if none does
  bool shared = false;          // true if a whole image's window serves every item that reads it
  i64 channels = 0;             // the number of channels in one pass over an image's tiles

  // `may_share` allows batch items that read the same image to share one copy of it. If the plan
  // then sets `shared`, the caller must process a block of channels in all those items before it
  // starts the next block.
  explicit WindowPlan(const SampleParams& p, bool wanted = true, bool may_share = false);
};

// Samples from a copy of an image region that has a border of zeros. Each thread has its own
// instance.
template <int D>
class ImageWindow {
 public:
  using V = Floats;

  ImageWindow(const SampleParams& p, const WindowPlan& plan, const Tiling<float, D>& tiling,
              In images)
      : p_(p), plan_(plan), tiling_(tiling), images_(images) {}

  // Samples channels [first, end) of batch item n at the points of tile t. Returns false if the
  // general sampler must process this tile instead.
  bool sample(Coordinates<float, D>& at, i64 n, i64 t, i64 first, i64 end, Out output);

  // Writes the gradient of tile t's coordinates to `sum`, using channels [first, end) of batch item
  // n. Returns false if the general sampler must process this tile instead.
  bool differentiate(Coordinates<float, D>& at, i64 n, i64 t, i64 first, i64 end, In grads,
                     V (*sum)[D + 1]);

 private:
  static constexpr int L = kLanes<float>, kRuns = kTileRuns<float>;

  template <class T>
  const T* plane(i64 n, i64 channel) const {
    return static_cast<const T*>(images_) + image_of(p_, n) * p_.image_batch_stride +
           channel * p_.image_channel_stride;
  }

  bool prepare(Coordinates<float, D>& at, i64 n, i64 t, i64 first, i64 end, bool keep_points);
  bool place(Coordinates<float, D>& at, i64 n, i64 patch);
  template <bool Mirrors>
  bool locate(Coordinates<float, D>& at, i64 n, i64 t, bool keep_points);
  template <class T>
  void copy_pairs(const T* plane, float* cells) const;
  void copy_channels(const float* planes, i64 count, float* cells) const;
  template <class T>
  bool sample_pairs(const Tile<float, D>& tile, i64 count, T* out) const;
  bool sample_channels(const Tile<float, D>& tile, const float* cells, i64 count, float* out) const;
  template <class T>
  void differentiate_pairs(const Tile<float, D>& tile, i64 count, const T* grads);
  void differentiate_channels(const Tile<float, D>& tile, const float* cells, i64 count,
                              const float* grads);
  STN_INLINE void fetch_channels(const float* cells, int r, int lane, V (&tap)[1 << D],
                                 V (&near)[D]) const;

  const SampleParams& p_;
  const WindowPlan& plan_;
  const Tiling<float, D>& tiling_;
  In images_;

  // What the window currently holds: the batch item (or the image, if items share the window), the
  // patch and the first channel.
  i64 item_ = -1, patch_ = -1, first_ = -1;
  bool worthwhile_ = false;
  // The window's origin and size in pixels. Up to two pixels on each side are the zero border.
  i64 low_[3] = {}, size_[3] = {1, 1, 1};
  // The window's strides, and its size in floats for one channel or for one vector of channels.
  i64 stride_[3] = {}, floats_ = 0;
  Scratch<float> cells_;

  // The range to which coordinates are clamped.
  float min_coordinate_[D], max_coordinate_[D];
  // The offset in bytes of the first pixel that each point reads.
  IndexVec<float> offset_[kRuns];
  V near_[kRuns][D], slope_[kRuns][D];
};

// Replaces ImageWindow in samplers that cannot use its fast path. Both methods always return false,
// which tells the caller to use the general sampler.
struct NoWindow {
  template <class... Any>
  explicit NoWindow(const Any&...) {}
  template <class... Any>
  bool sample(const Any&...) {
    return false;
  }
  template <class... Any>
  bool differentiate(const Any&...) {
    return false;
  }
};

template <class S>
using WindowOf =
    std::conditional_t<(kQuads > 0 && S::kAdjacent && S::K == 2 && sizeof(typename S::R) == 4),
                       ImageWindow<S::D>, NoWindow>;

}  // namespace stn
