// Shared code for the deformable registration kernels. Each thread computes one voxel.
// FieldParams in common/params.h describes the operators.
#pragma once

#include "cuda/elements.h"

namespace stn {

struct VoxelLayout {
  i64 voxels;
  Divisor size[3];
};

// A voxel's value and its two neighbors along each axis. At the edge of the image, the voxel's own
// value replaces the missing neighbor.
struct Neighborhood {
  float center, behind[D], ahead[D];
};

// The voxel that this thread computes.
struct Voxel {
  I number;     // the voxel's index in memory order
  I count;      // the number of voxels, which is also the stride between a field's components
  I index[D];   // the voxel's index along each axis, x first
  bool exists;  // false for the spare threads of the last block

  STN_INLINE explicit Voxel(const VoxelLayout& layout) : layout_(layout) {
    number = block_number() * kThreads + I(threadIdx.x);
    count = I(layout.voxels);
    exists = number < count;
    I rest = number;
    STN_UNROLL
    for (int a = 0; a < D; ++a) index[a] = take_digit(rest, layout.size[a]);
  }

  // Returns the offset of this voxel's value in the given component of a displacement field. For a
  // single-channel image, use component 0.
  STN_INLINE I element(int component = 0) const { return component * count + number; }

  STN_INLINE Neighborhood neighborhood(const float* values, int component = 0) const {
    const float* const here = values + element(component);
    Neighborhood found;
    found.center = read(here);
    I stride = 1;
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      const I size = I(layout_.size[a].value);
      found.behind[a] = read(here - (index[a] > 0 ? stride : 0));
      found.ahead[a] = read(here + (index[a] + 1 < size ? stride : 0));
      stride *= size;
    }
    return found;
  }

 private:
  const VoxelLayout& layout_;
};

}  // namespace stn
