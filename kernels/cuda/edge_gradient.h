// The image gradient that edge_energy.cu and edge_directions.cu both compute. Computing it twice
// needs no temporary image.
#pragma once

#include "cuda/voxel.h"

namespace stn {

// The central differences of an image at one voxel, each multiplied by its axis's gain.
struct EdgeGradient {
  float along[3] = {};  // x first; the component along z is 0 in 2D
  float square = 0;     // the square of the gradient's length

  STN_INLINE EdgeGradient(const FieldParams& p, const Voxel& voxel, const float* image) {
    const Neighborhood values = voxel.neighborhood(image);
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      along[a] = (values.ahead[a] - values.behind[a]) * float(p.gain[a]);
      square = mul_add(along[a], along[a], square);
    }
  }
};

}  // namespace stn
