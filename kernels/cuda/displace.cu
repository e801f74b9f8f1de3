// Warps an image with linear interpolation. Output voxel x is first moved by the displacement
// field(x), and then transformed by the affine `matrix`. The image is sampled at the result.
#include "cuda/voxel.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_displace(const __grid_constant__ FieldParams p, const __grid_constant__ VoxelLayout layout,
                 const float* image, const float* field, const float* matrix, float* warped) {
  const Voxel voxel(layout);
  if (!voxel.exists) return;
  float point[D];
  STN_UNROLL
  for (int a = 0; a < D; ++a) point[a] = float(voxel.index[a]) + read(field + voxel.element(a));

  // The image has fewer than 2^31 voxels, so its offsets fit into 32 bits.
  const i32 stride[3] = {1, i32(p.image_size[0]), i32(p.image_size[0] * p.image_size[1])};
  i32 offset = 0;
  float fraction[D], distance_outside = 0;
  STN_UNROLL
  for (int a = 0; a < D; ++a) {
    const float* const row = matrix + a * (D + 1);
    float coordinate = read(row + D);
    STN_UNROLL
    for (int b = 0; b < D; ++b) coordinate = mul_add(point[b], read(row + b), coordinate);
    // Apply `larger` before `smaller`, because this order turns a NaN coordinate into 0. Every read
    // then stays inside the image.
    const float last = float(p.image_size[a] - 1), clamped = smaller(larger(coordinate, 0.f), last);
    const float cell = smaller(round_down(clamped), last - 1);
    distance_outside = larger(distance_outside, magnitude(coordinate - clamped));
    fraction[a] = clamped - cell;
    offset += i32(cell) * stride[a];
  }

  float corner[1 << D];
  STN_UNROLL
  for (int k = 0; k < 1 << D; ++k) {
    corner[k] = read(image + offset + k % 2 + k / 2 % 2 * stride[1] + k / 4 * stride[2]);
  }
  STN_UNROLL
  for (int a = 0; a < D; ++a) {
    STN_UNROLL
    for (int k = 0; k < 1 << (D - 1 - a); ++k) {
      corner[k] = mul_add(corner[2 * k + 1] - corner[2 * k], fraction[a], corner[2 * k]);
    }
  }
  write(warped + voxel.element(), p.zeros && distance_outside > 0.5f ? 0.f : corner[0]);
}

}  // namespace stn
