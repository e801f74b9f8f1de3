// Computes one level of a mipmap from the next finer level, with one thread per written pixel.
//
//   kBackward  whether to compute a level's gradient instead. That gradient is the sum of two
//              terms. One (`own`) comes from the points that sampled this level. The other flows
//              back from the next coarser level.
#include "cuda/threads.h"

#include "common/mipmap.h"

namespace stn {

// The size of one mipmap level, and where it is stored in a buffer. For plane i (one channel of one
// image), the level starts at element i * plane_stride + offset.
struct LevelLayout {
  i64 offset, plane_stride;
  Divisor size[3];
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_mipmap_level(i64 count, i64 has_own, const __grid_constant__ LevelLayout source,
                     const __grid_constant__ LevelLayout target, const R* from, const R* own,
                     R* to) {
  I plane = block_number() * I(blockDim.x) + I(threadIdx.x);
  if (plane >= count) return;
  i64 at[3], written = 0;
  PixelRange range[3];
  STN_UNROLL
  for (int a = 0; a < 3; ++a) {
    at[a] = take_digit(plane, target.size[a]);
    range[a] =
        kBackward ? parents(at[a], target.size[a].value) : children(at[a], source.size[a].value);
  }
  STN_UNROLL
  for (int a = 2; a >= 0; --a) written = written * target.size[a].value + at[a];
  written += plane * target.plane_stride + target.offset;
  from += plane * source.plane_stride + source.offset;

  R sum = 0;
  for (i64 z = range[2].first; z < range[2].first + range[2].count; ++z) {
    for (i64 y = range[1].first; y < range[1].first + range[1].count; ++y) {
      for (i64 x = range[0].first; x < range[0].first + range[0].count; ++x) {
        const R value = read(from + (z * source.size[1].value + y) * source.size[0].value + x);
        const int members = children(x, target.size[0].value).count *
                            children(y, target.size[1].value).count *
                            children(z, target.size[2].value).count;
        sum += kBackward ? value * reciprocal(R(members)) : value;
      }
    }
  }
  if (!kBackward) sum *= reciprocal(R(range[0].count * range[1].count * range[2].count));
  write(to + written, has_own ? sum + read(own + written) : sum);
}

}  // namespace stn
