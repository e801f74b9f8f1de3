// One update of iterative registration: composes the displacement field with a small step in the
// direction of the vector field `force`. blur.cu then smooths the result.
#include "cuda/voxel.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_advect(const __grid_constant__ FieldParams p, const __grid_constant__ VoxelLayout layout,
               const float* field, const float* force, const float* softness, float* composed) {
  const Voxel voxel(layout);
  if (!voxel.exists) return;
  float step[D], squared_length = read(softness);
  STN_UNROLL
  for (int a = 0; a < D; ++a) {
    step[a] = read(force + voxel.element(a));
    squared_length = mul_add(step[a], step[a], squared_length);
  }
  const float scale = 1.f / sqrt(squared_length);
  STN_UNROLL
  for (int a = 0; a < D; ++a) step[a] *= scale * float(p.gain[a]);

  STN_UNROLL
  for (int component = 0; component < D; ++component) {
    const Neighborhood old = voxel.neighborhood(field, component);
    float sum = old.center + step[component];
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      const float neighbor = step[a] > 0 ? old.ahead[a] : old.behind[a];
      sum = mul_add(neighbor - old.center, magnitude(step[a]), sum);
    }
    write(composed + voxel.element(component), sum);
  }
}

}  // namespace stn
