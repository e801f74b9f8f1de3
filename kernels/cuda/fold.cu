// The gradient of pad. Each input element sums the gradients of its readers, which are the output
// elements that were copied from it. The order of the sum is fixed.
//
//   kDType  the dtype of both gradients
//
// Each thread processes kVector elements (see bundle.h). These elements are neighbors along one
// axis, either the innermost or the outermost. kVector may be greater than 1 only if that axis is
// neither padded nor cropped.
#include "cuda/bundle.h"
#include "cuda/remap.h"

namespace stn {

// For each axis, the larger of the amounts by which its two ends are padded or cropped. The Python
// caller computes these values to avoid a compiler bug: on sm_90 and newer, ptxas can drop the
// minus sign from max(x, -x), however the expression is written (pytorch#190973).
struct Margins {
  i64 of[kMaxRank];
};

// Returns the output indices to which padding copies input index i along one axis. If i is farther
// than `margin` from both ends of the axis, there is exactly one such index. The slow divisions in
// readers_of() are then skipped.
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
  I stride[kMaxRank], reader_index[kMaxRank];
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
      reader_index[a] = 0;
      more &= readers[a].size() > 0;
    }
  }

  Values<R> sum = {};
  while (more) {
    // readers[a] lists the output indices along axis a that were copied from this input element.
    // `reader_index` steps through all their combinations, like the digits of a counter.
    I at = 0;
    bool carry = true;
    STN_UNROLL
    for (int a = 0; a < kRank; ++a) {
      if (kWhole(a)) continue;
      at += readers[a][reader_index[a]] * stride[a];
      reader_index[a] += carry;
      carry = reader_index[a] == readers[a].size();
      if (carry) reader_index[a] = 0;
    }
    more = !carry;
    const Values<R> g = source.load<R>(grad, kDType, at);
    STN_UNROLL
    for (int v = 0; v < kVector; ++v) sum.at[v] += g.at[v];
  }
  target.store(input_grad, kDType, sum);
}

}  // namespace stn
