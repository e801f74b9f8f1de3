// Computes each block's part of the two sums that edge_directions.cu needs: the weighted sum of the
// image's squared gradients, and the sum of the weights. sum_parts.cu then adds up the parts.
#include "cuda/edge_gradient.h"

namespace stn {

// `parts` has the shape (blocks, 2).
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_edge_energy(const __grid_constant__ FieldParams p,
                    const __grid_constant__ VoxelLayout layout, const float* image,
                    const float* weights, double* parts) {
  const Voxel voxel(layout);
  float energy = 0, weight = 0;
  // The spare threads can't return early, because every thread of the block takes part in the sums.
  if (voxel.exists) {
    weight = read(weights + voxel.element());
    energy = EdgeGradient(p, voxel, image).square * weight;
  }
  energy = sum_across(energy, kThreads);
  weight = sum_across(weight, kThreads);
  if (threadIdx.x == 0 && voxel.exists) {
    write(parts + 2 * block_number(), double(energy));
    write(parts + 2 * block_number() + 1, double(weight));
  }
}

}  // namespace stn
