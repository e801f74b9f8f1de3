// pad and flip. A thread copies the same place from several slices of the outermost axis, so they
// share the index arithmetic of the others.
//
//   kBytes   of an element, after Python has joined neighbours that move together
//   kVector  slices per thread
#include "cuda/remap.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_remap(const __grid_constant__ RemapParams p, const __grid_constant__ RemapLayout layout,
              In input, Out output) {
  const I number = thread_number(), threads = I(layout.threads);
  if (number >= threads) return;

  // Moves `from` to the input of output o along axis a, and tells whether there is one.
  const auto follow = [&](int a, I o, I& from) {
    const I i = kWhole(a) ? o : input_of(p.axis[a], kPadding, o);
    const bool inside = kWhole(a) || kPadding != kConstant || i >= 0;
    from += inside ? i * I(p.axis[a].stride) : 0;
    return inside;
  };

  const int last = kRank - 1;
  I slice = number, inner = I(p.offset);
  bool inner_inside = true;
  STN_UNROLL
  for (int a = 0; a < last; ++a)
    inner_inside &= follow(a, take_digit(slice, layout.size[a]), inner);

  const I slices = I(p.axis[last].out), apart = I(layout.size[last].value);
  I from[kMostValues];
  bool inside[kMostValues];
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) {
    from[v] = inner;
    inside[v] = follow(last, smaller(slice + v * apart, slices - 1), from[v]) && inner_inside;
  }

  Chunk chunk[kMostValues];
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) {
    chunk[v] = {{u32(p.value[0]), u32(p.value[0] >> 32), u32(p.value[1]), u32(p.value[1] >> 32)}};
    if (inside[v]) chunk[v] = read_chunk(input + i64(from[v]) * kBytes, kBytes);
  }
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) {
    const Out to = output + i64(number + v * threads) * kBytes;
    if (slice + v * apart < slices) write_chunk(to, kBytes, chunk[v]);
  }
}

}  // namespace stn
