// Computes, at each voxel, the smallest Jacobian determinant of x + field(x) among the grid cells
// that meet at that voxel.
#include "common/cell_volume.h"
#include "cuda/voxel.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_least_jacobian(const __grid_constant__ FieldParams,
                       const __grid_constant__ VoxelLayout layout, const float* field,
                       float* result) {
  const Voxel voxel(layout);
  if (!voxel.exists) return;
  // The vectors between this voxel and its neighbors, after the deformation. Along axis a,
  // edge[a][0] points from the previous voxel to this one, and edge[a][1] points from this voxel to
  // the next one. The last index selects a component of the vector.
  float edge[D][2][D];
  STN_UNROLL
  for (int component = 0; component < D; ++component) {
    const Neighborhood shift = voxel.neighborhood(field, component);
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      edge[a][0][component] = shift.center - shift.behind[a] + float(a == component);
      edge[a][1][component] = shift.ahead[a] - shift.center + float(a == component);
    }
  }
  float least = bit_cast<float>(0x7f800000);  // infinity
  STN_UNROLL
  for (int cell = 0; cell < 1 << D; ++cell) least = smaller(least, cell_volume<D>(edge, cell));
  write(result + voxel.element(), least);
}

}  // namespace stn
