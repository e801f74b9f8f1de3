// The sampler's fast path, for linear mode in float32.
//
// The part of the image that a patch of tiles reads is first copied into a window, with a border of
// zeros round it. Clamping a coordinate to the window then replaces every mask. Border and
// reflection padding bring the coordinate inside the image first. The copy is laid out so that few
// loads fetch a point's taps:
//
//   pairs      each row is interleaved with the next, so one 16-byte load is four taps
//   channels   a pixel's channels lie side by side, so one load is a tap of a vector of channels
//
// It knows nothing of NaN and infinity. A tile that meets one is declined, as is one whose window
// would cost more than it saves, and the general sampler takes those.
#pragma once

#include "cpu/kernels.h"
#include "cpu/quads.h"
#include "cpu/stencil.h"

namespace stn {

// What one call's threads agree on.
struct WindowPlan {
  bool usable = false;
  bool across = false;   // the layout is channels, and not pairs
  bool patches = false;  // each patch of tiles has its own window, and not each image
  bool mirrors = false;  // every axis has reflection padding, and not none
  i64 channels = 0;      // to take through all of an image's tiles at a time

  explicit WindowPlan(const SampleParams& p, bool wanted = true);
};

// One per thread.
template <int D>
class ImageWindow {
 public:
  using V = Floats;

  ImageWindow(const SampleParams& p, const WindowPlan& plan, const Tiling<float, D>& tiling,
              In images)
      : p_(p), plan_(plan), tiling_(tiling), images_(images) {}

  // Samples channels [first, end) of item n at tile t, unless it declines.
  bool sample(Coordinates<float, D>& at, i64 n, i64 t, i64 first, i64 end, Out output);

  // The same for the gradient of the tile's coordinates, which goes to `sum`.
  bool differentiate(Coordinates<float, D>& at, i64 n, i64 t, i64 first, i64 end, In grads,
                     V (*sum)[D + 1]);

 private:
  static constexpr int L = kLanes<float>, kRuns = kTileRuns<float>;

  template <class T>
  const T* plane(i64 n, i64 channel) const {
    return static_cast<const T*>(images_) + (p_.image_batch == 1 ? 0 : n) * p_.image_batch_stride +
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

  i64 item_ = -1, patch_ = -1, first_ = -1;  // whose window this is
  bool worthwhile_ = false;
  i64 low_[3] = {}, size_[3] = {1, 1, 1};  // in pixels, of which two on each side may be border
  i64 stride_[3] = {}, floats_ = 0;        // of one plane, or one vector of channels
  Scratch<float> cells_;

  float least_[D], most_[D];       // the coordinates that it serves
  IndexVec<float> offset_[kRuns];  // in bytes
  V near_[kRuns][D], slope_[kRuns][D];
};

// Stands in for the samplers that have no window.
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
