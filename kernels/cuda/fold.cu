// The gradient of pad: each input gathers the outputs that read it, in a fixed order.
//
//   kDType  of both gradients
//
// A bundle is adjacent along the innermost axis, or else runs along the outermost. That axis is
// whole unless kVector is 1.
#include "cuda/bundle.h"
#include "cuda/remap.h"

namespace stn {

// The most that each axis is padded or cropped by at either end. The host works it out: from sm_90
// on, ptxas can drop the sign from a maximum of x and -x, however it is spelt (pytorch#190973).
struct Margins {
  i64 of[kMaxRank];
};

// Inputs farther from both ends than the margin need none of readers_of's divisions.
STN_INLINE Readers<I> readers_along(const MapAxis& axis, I margin, I i) {
  if (i > margin && I(axis.in) - 1 - i > margin) return {{i + I(axis.before), 0}, {1, 0}, 1};
  return readers_of(axis, kPadding, i);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_fold(const __grid_constant__ RemapParams p, const __grid_constant__ RemapLayout layout,
             const __grid_constant__ Margins margins, In grad, Out input_grad) {
  I rest = thread_number();
  if (rest >= I(layout.threads)) return;

  const int last = kRank - 1;
  Bundle source = {}, target = {};
  Readers<I> readers[kMaxRank];
  I stride[kMaxRank], pick[kMaxRank];
  bool more = true;
  STN_UNROLL
  for (int a = 0; a < kRank; ++a) {
    I i = a == last ? rest * planes_per_bundle() : take_digit(rest, layout.size[a]);
    if (a == 0 && kAdjacent) i *= kVector;
    stride[a] = a == 0 ? 1 : stride[a - 1] * I(p.axis[a - 1].out);
    target.first += i * I(p.axis[a].stride);
    if (a == last) {
      source.count = target.count = I(p.axis[a].in) - i;
      source.step = stride[a];
      target.step = I(p.axis[a].stride);
    }
    if (kWhole(a)) {
      source.first += i * stride[a];
    } else {
      readers[a] = readers_along(p.axis[a], I(margins.of[a]), i);
      pick[a] = 0;
      more &= readers[a].size() > 0;
    }
  }

  Values<R> sum = {};
  while (more) {
    // `pick` counts through the readers of all axes, as an odometer does.
    I at = 0;
    bool carry = true;
    STN_UNROLL
    for (int a = 0; a < kRank; ++a) {
      if (kWhole(a)) continue;
      at += readers[a][pick[a]] * stride[a];
      pick[a] += carry;
      carry = pick[a] == readers[a].size();
      if (carry) pick[a] = 0;
    }
    more = !carry;
    const Values<R> g = source.load<R>(grad, kDType, at);
    STN_UNROLL
    for (int v = 0; v < kVector; ++v) sum.at[v] += g.at[v];
  }
  target.store(input_grad, kDType, sum);
}

}  // namespace stn
