// The steps of deformable registration. They have no CUDA kernels, so on a GPU their reference
// implementations run.
//
// Every tensor is float32 and contiguous, and holds one sample. A displacement field has the shape
// (ndim, z, y, x). Its values are in voxels, and its first component is x. FieldParams follows the
// rules in common/params.h.
#pragma once

#include "cpu/kernels.h"

namespace stn {

struct FieldParams {
  i64 ndim;
  i64 size[3];
  // For displace: the image's size. Each entry is at least 2, and their product is below 2^31.
  i64 image_size[3];
  // For displace: nonzero to read 0 outside the image, or 0 to repeat the edge values.
  i64 zeros;
  // For force and advect: the Gaussian blur of the result, which uses symmetric padding.
  i64 radius[3];
  double sigma[3];
  double gain[3];     // for force and advect: a factor for each component
  double difference;  // for force: the weight of the squared difference
};

// Samples the image at matrix * (x + field(x), 1) for every voxel x, with linear interpolation. The
// matrix has the shape (ndim, ndim + 1).
void displace(const FieldParams& p, In image, In field, In matrix, Out warped);

// Computes the force field that drives the registration: the central differences of the warped
// image, multiplied by (score_grad + p.difference * (target - warped)) * weights, and then blurred.
// `score_grad` is the gradient of the similarity score with respect to each warped voxel.
void force(const FieldParams& p, In score_grad, In warped, In target, In weights, Out result);

// Composes the field with a small step v along the force. The result is v(x) + field(x + v(x)),
// where v = gain * force / sqrt(|force|^2 + softness) and softness is a scalar. The step is shorter
// than one voxel, so field(x + v) is estimated from the finite differences toward the neighbors in
// the direction of v, instead of by interpolation.
void advect(const FieldParams& p, In field, In force, In softness, Out result);

// Computes, for each voxel, the smallest Jacobian determinant of x + field(x) among the grid cells
// that have this voxel as a corner.
void least_jacobian(const FieldParams& p, In field, Out result);

}  // namespace stn
