// The sampler's fast path for linear mode in float32.
//
// A tile is a block of output points, and a patch is a group of neighboring tiles. The image region
// that a patch reads is first copied into a buffer with a border of zeros. This buffer is called
// the window. Clamping a coordinate to the window then replaces all bounds checks. With "border" or
// "reflection" padding, the coordinate is first mapped into the image. The window has one of two
// layouts, so that few loads fetch a point's taps (the pixels that it reads):
//
//   pairs      each row is interleaved with the next, so one 16-byte load fetches four taps
//   channels   a pixel's channels are adjacent, so one load fetches a tap for a vector of channels
//
// This path does not handle NaN or infinity. If a tile encounters such a value, the general sampler
// processes that tile instead. The general sampler is also used if copying the window would cost
// more time than it saves.
#pragma once

#include "cpu/kernels.h"
#include "cpu/quads.h"
#include "cpu/stencil.h"

namespace stn {

// The settings of the fast path that samples from a window, which is a copy of an image region.
// They are chosen once per call, and all threads use them.
struct WindowPlan {
  bool usable = false;
  // If true, the window stores a pixel's channels together. If false, it stores each channel
  // separately, with each row interleaved with the next row.
  bool channel_layout = false;
  // If true, a separate window is copied for each patch (a block of output points). If false, one
  // window serves the whole image.
  bool patches = false;
  // Whether the padding is reflection. The fast path is not used if only some axes reflect.
  bool mirrors = false;
  bool shared = false;  // true if batch items that read the same image share one window
  i64 channels = 0;     // the number of channels processed in one pass over the output points

  // Only if `forward` is true may the constructor set `channel_layout` or `shared`. If `shared` is
  // set, the caller must process one block of channels for all the batch items that read an image
  // before it starts the next block of channels.
  explicit WindowPlan(const SampleParams& p, bool wanted = true, bool forward = false);
};

// Copies an image region into a buffer with a border of zeros, and samples from that buffer. Each
// thread has its own instance.
template <int D>
class ImageWindow {
 public:
  using V = Floats;

  ImageWindow(const SampleParams& p, const WindowPlan& plan, const Tiling<float, D>& tiling,
              In images)
      : p_(p), plan_(plan), tiling_(tiling), images_(images) {}

  // Samples channels [first, end) of batch item `n` at the points of tile `t` (a block of output
  // points). Returns false if the general sampler must process this tile instead.
  bool sample(Coordinates<float, D>& at, i64 n, i64 t, i64 first, i64 end, Out output);

  // Writes to `sum` the gradient with respect to the coordinates of tile `t` (a block of output
  // points). Only channels [first, end) of batch item `n` contribute. Returns false if the general
  // sampler must process this tile instead.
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
  STN_INLINE void fetch_channels(const float* cells, int r, int lane, V (&tap)[1 << D],
                                 V (&near)[D]) const;

  const SampleParams& p_;
  const WindowPlan& plan_;
  const Tiling<float, D>& tiling_;
  In images_;

  // The window is the buffer `cells_`, which holds a copy of an image region. These fields say for
  // which batch item, patch (block of output points) and first channel the current copy was made.
  // If batch items share the window, `item_` is the index of their input image instead.
  i64 item_ = -1, patch_ = -1, first_ = -1;
  bool worthwhile_ = false;
  // The window's origin and size in pixels. They include a border of zeros, which is up to two
  // pixels wide on each side.
  i64 low_[3] = {}, size_[3] = {1, 1, 1};
  // The window's strides, and the number of floats that it needs for one channel. If
  // `plan_.channel_layout` is true, that number is for one SIMD vector of channels instead.
  i64 stride_[3] = {}, floats_ = 0;
  Scratch<float> cells_;

  // The range to which coordinates are clamped.
  float min_coordinate_[D], max_coordinate_[D];
  // For each output point, the byte offset in the window of the first pixel that the point reads.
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
