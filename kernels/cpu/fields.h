// The steps of deformable registration. They have no CUDA kernels: on a GPU their twins run.
//
// Every tensor is float32, dense and of one sample. A field is (ndim, z, y, x), in voxels, x first.
// The struct follows the rules of common/params.h.
#pragma once

#include "cpu/kernels.h"

namespace stn {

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
