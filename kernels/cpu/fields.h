// The steps of deformable registration. They have no CUDA kernels: on a GPU their twins run.
//
// Every tensor is float32, dense and of one sample. A field is (ndim, z, y, x), in voxels, x first.
// The struct follows the rules of common/params.h.
#pragma once

#include "cpu/kernels.h"

namespace stn {

struct FieldParams {
  i64 ndim;
  i64 size[3];
  i64 image_size[3];  // displace: each at least 2, and fewer than 2^31 voxels in all
  i64 zeros;          // displace: whether 0 lies beyond the image's edge, and not the edge's value
  i64 radius[3];      // force and advect end with a Gaussian blur, mirrored at the edge
  double sigma[3];
  double gain[3];     // force and advect: what each component is multiplied by
  double difference;  // force: the weight of the squared difference
};

// The image at matrix * (x + field(x), 1), linearly interpolated. The matrix is (ndim, ndim + 1).
void displace(const FieldParams& p, In image, In field, In matrix, Out warped);

// (pull + difference * (target - warped)) * weights, times the warped image's central differences.
void force(const FieldParams& p, In pull, In warped, In target, In weights, Out result);

// The field after a first step of v = gain * force / sqrt(|force|^2 + softness), where softness is
// one number: v(x) + field(x + v(x)). The step is under a voxel, so the difference towards the
// neighbor that it points at stands in for interpolation.
void advect(const FieldParams& p, In field, In force, In softness, Out result);

// The least Jacobian determinant of x + field(x) at each voxel, among the cells that meet there.
void least_jacobian(const FieldParams& p, In field, Out result);

}  // namespace stn
