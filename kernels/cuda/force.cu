// Computes the force field of deformable registration: the direction in which each voxel should
// move to make the images more similar. blur.cu then smooths this field.
#include "cuda/voxel.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_force(const __grid_constant__ FieldParams p, const __grid_constant__ VoxelLayout layout,
              const float* score_grad, const float* warped, const float* target,
              const float* weights, float* force) {
  const Voxel voxel(layout);
  if (!voxel.exists) return;
  const I at = voxel.element();
  const Neighborhood image = voxel.neighborhood(warped);
  const float residual = read(target + at) - image.center;
  const float strength =
      (read(score_grad + at) + residual * float(p.difference)) * read(weights + at);
  STN_UNROLL
  for (int a = 0; a < D; ++a) {
    const float slope = (image.ahead[a] - image.behind[a]) * float(p.gain[a]);
    write(force + voxel.element(a), slope * strength);
  }
}

}  // namespace stn
