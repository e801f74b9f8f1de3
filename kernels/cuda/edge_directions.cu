// Encodes the edge direction at each voxel as a vector that ignores the gradient's sign. The vector
// holds the traceless part of the gradient's outer product with itself, which has 2 components in
// 2D and 5 in 3D. It is divided by the squared gradient plus that square's mean over the image, so
// strong edges all get about the same length, and flat regions get about zero.
#include "cuda/edge_gradient.h"

namespace stn {

// `sums` holds the two totals of edge_energy.cu.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_edge_directions(const __grid_constant__ FieldParams p,
                        const __grid_constant__ VoxelLayout layout, const float* image,
                        const float* weights, const float* sums, float* directions) {
  const Voxel voxel(layout);
  if (!voxel.exists) return;
  const EdgeGradient gradient(p, voxel, image);
  const float mean = read(sums) / (read(sums + 1) + 1e-9f) + 1e-12f;
  const float scale = read(weights + voxel.element()) / (gradient.square + mean);
  const float x = gradient.along[0], y = gradient.along[1], z = gradient.along[2];
  constexpr float kInverseRootOf12 = 0.28867513f;
  const float channels[5] = {(x * x - y * y) * 0.5f, x * y, x * z, y * z,
                             (3.f * z * z - gradient.square) * kInverseRootOf12};
  STN_UNROLL
  for (int c = 0; c < (D == 2 ? 2 : 5); ++c)
    write(directions + voxel.element(c), channels[c] * scale);
}

}  // namespace stn
