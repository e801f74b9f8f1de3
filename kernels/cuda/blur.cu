// Applies a Gaussian blur along one axis. The backward pass is the same blur.
//
//   kPadding    the padding rule, as in BlurParams
//   kTabulated  whether `taps` holds all the filter's weights. If not, each weight is computed
//               where it is needed.
#include "common/index_map.h"
#include "cuda/line.h"

namespace stn {

constexpr int kMostTaps = 128;

struct Taps {
  R at[kMostTaps];  // the filter's weights, indexed by the distance from its center
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_blur(const __grid_constant__ BlurParams p, const __grid_constant__ LineLayout layout,
             const __grid_constant__ Taps taps, const R* input, R* output) {
  const Line line(layout, p.size);
  if (!line.exists) return;
  const I radius = I(p.radius[kAxis]);
  I from = line.first - radius, to = line.first + kVector - 1 + radius;
  if (kPadding == kConstant) {
    from = larger<I>(from, 0);
    to = smaller<I>(to, line.size - 1);
  }

  const MapAxis axis = {line.size, line.size, 0, 0};
  Values<R> sums = {};
  for (I i = from; i <= to; ++i) {
    const I inside = kPadding == kConstant ? i : input_of(axis, kPadding, i);
    const R value = read(input + line.element(inside));
    STN_UNROLL
    for (int v = 0; v < kVector; ++v) {
      const I center = line.first + v, distance = i < center ? center - i : i - center;
      if (distance > radius) continue;  // skip the value, because 0 * NaN would spread a NaN
      const double sigmas = double(distance) / p.sigma[kAxis];
      const R tap = kTabulated ? taps.at[distance] : taps.at[0] * R(exp(-0.5 * sigmas * sigmas));
      sums.at[v] += tap * value;
    }
  }
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) {
    if (line.first + v < line.size) write(output + line.element(line.first + v), sums.at[v]);
  }
}

}  // namespace stn
