// The Jacobian determinant of a deformed grid cell, for plain numbers or SIMD vectors.
#pragma once

#include "common/portable.h"

namespace stn {

// Returns the signed volume of one of the 2^D grid cells that meet at a voxel. edge[a][0] is the
// vector from the previous voxel along axis a to this voxel. edge[a][1] is the vector from this
// voxel to the next one. Each vector has D components. Bit a of `cell` selects which of the two is
// the cell's edge along axis a.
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
