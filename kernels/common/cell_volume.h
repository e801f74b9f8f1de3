// The Jacobian determinant of a deformed grid cell, for plain numbers or SIMD vectors.
#pragma once

#include "common/portable.h"

namespace stn {

// Returns the signed volume of one of the 2^D grid cells that meet at a voxel. edge[a][side] is the
// cell edge along axis a, as a vector of D components. Side 0 is behind the voxel, and side 1 is
// ahead of it. Bit a of `cell` selects the side along axis a.
template <int D, class V>
STN_INLINE V cell_volume(const V (&edge)[D][2][D], int cell) {
  const V *u = edge[0][cell & 1], *v = edge[1][cell >> 1 & 1];
  const V area = u[0] * v[1] - u[1] * v[0];
  if constexpr (D == 3) {
    const V* w = edge[2][cell >> 2];
    return area * w[2] + (u[1] * v[2] - u[2] * v[1]) * w[0] + (u[2] * v[0] - u[0] * v[2]) * w[1];
  } else {
    return area;
  }
}

}  // namespace stn
