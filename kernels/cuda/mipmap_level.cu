// One level of a mipmap from the one before it, with a thread for each pixel that is written.
//
//   kBackward  instead that level's gradient: its `own` part, plus its share of the next one's
#include "cuda/threads.h"

#include "common/mipmap.h"

namespace stn {

// Where a level lies in its tensor.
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
  PixelRange few[3];
  STN_UNROLL
  for (int a = 0; a < 3; ++a) {
    at[a] = take_digit(plane, target.size[a]);
    few[a] =
        kBackward ? parents(at[a], target.size[a].value) : children(at[a], source.size[a].value);
  }
  STN_UNROLL
  for (int a = 2; a >= 0; --a) written = written * target.size[a].value + at[a];
  written += plane * target.plane_stride + target.offset;
  from += plane * source.plane_stride + source.offset;

  R sum = 0;
  for (i64 z = few[2].first; z < few[2].first + few[2].count; ++z) {
    for (i64 y = few[1].first; y < few[1].first + few[1].count; ++y) {
      for (i64 x = few[0].first; x < few[0].first + few[0].count; ++x) {
        const R value = read(from + (z * source.size[1].value + y) * source.size[0].value + x);
        const int members = children(x, target.size[0].value).count *
                            children(y, target.size[1].value).count *
                            children(z, target.size[2].value).count;
        sum += kBackward ? value * reciprocal(R(members)) : value;
      }
    }
  }
  if (!kBackward) sum *= reciprocal(R(few[0].count * few[1].count * few[2].count));
  write(to + written, has_own ? sum + read(own + written) : sum);
}

}  // namespace stn
