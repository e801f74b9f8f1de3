// Finds the input pixel that each output point reads in nearest mode.
#pragma once

#include "cpu/sources.h"

namespace stn {

// For each point in a tile (a block of output points), the nearest input pixel.
template <class R, int D>
struct NearestPixels {
  // The pixel's offset, which is always inside the image.
  IndexVec<R> offset[kTileRuns<R>];
  // A mask. It is all ones if the point copies the pixel. It is 0 if the point gets the fill value.
  IndexVec<R> found[kTileRuns<R>];
  // True if some coordinate may be NaN or infinite. The caller must then check for such points.
  bool may_be_undefined;

  __attribute__((noinline)) void find(const SampleParams& p, Coordinates<R, D>& at, i64 n, i64 t) {
    using V = Vec<R>;
    Axis<R> axis[D];
    Index<R> stride[D];
    bool is_plain = true;
    for (int a = 0; a < D; ++a) {
      axis[a] = image_axis<R>(p, a), stride[a] = Index<R>(p.image_stride[a]);
      is_plain &= axis[a].padding <= kReplicate;
    }
    V total{};
    // pick(x, a, index) sets `index` to the nearest pixel along axis a. It returns a mask of the
    // lanes that use this pixel instead of the fill value.
    const auto run_with = [&](auto pick) STN_LAMBDA {
      return [&, pick](int r, const V(&point)[D]) STN_LAMBDA {
        IndexVec<R> place{}, inside = ~IndexVec<R>{};
        V sum = point[0], index;
        STN_UNROLL
        for (int a = 0; a < D; ++a) {
          inside &= IndexVec<R>(pick(point[a], a, index));
          place += to_index(index) * stride[a];
          if (a > 0) sum += point[a];
        }
        offset[r] = place, found[r] = inside, total += sum;
      };
    };
    if (is_plain) {
      // is_border[a] is all ones if axis a has border padding (kReplicate). Along such an axis, a
      // point outside the image uses the pixel at the edge instead of the fill value.
      IndexVec<R> is_border[D];
      for (int a = 0; a < D; ++a) is_border[a] = IndexVec<R>{} - (axis[a].padding == kReplicate);
      at.for_each_run(n, t, false, run_with([&](V x, int a, V& index) STN_LAMBDA {
                        const V nearest = round_even(x);
                        index = clamp(nearest, R(0), axis[a].last());
                        return IndexVec<R>(index == nearest) | is_border[a];
                      }));
    } else {
      at.for_each_run(n, t, true, run_with([&](V x, int a, V& index) STN_LAMBDA {
                        const Taps<V, 1> taps = find_taps<1>(x, axis[a]);
                        index = taps.index[0];
                        return taps.weight[0] != R(0);
                      }));
    }
    may_be_undefined = any_nan(total - total);
  }

  // Estimates the memory offset from the input pixels of this tile (block of output points) to
  // those of the next tile. It assumes that the coordinates continue to change at the same rate.
  i64 step_to_next_tile(int runs) const {
    constexpr int kRunsInRow = Tiling<R, D>::kBox[0] / kLanes<R>;
    const int r = runs / 2 / kRunsInRow * kRunsInRow;
    return runs < 2 * kRunsInRow ? 0
                                 : i64(offset[r + kRunsInRow - 1][kLanes<R> - 1]) - offset[r][0];
  }
};

// Returns a mask of the points whose coordinates are invalid (see `poison_of`).
template <class V, int D>
STN_INLINE auto is_undefined(const SampleParams& p, const V (&point)[D]) {
  V poison{};
  for (int a = 0; a < D; ++a) poison += poison_of(point[a], image_axis<Lane<V>>(p, a));
  return poison != V{};
}

}  // namespace stn
