#include "common/cell_volume.h"
#include "cpu/gather.h"
#include "cpu/kernels.h"
#include "cpu/separable.h"
#include "cpu/threads.h"

namespace stn {
namespace {

constexpr int L = kLanes<float>;

const float* floats(In tensor) { return static_cast<const float*>(tensor); }

i64 voxels_of(const FieldParams& p) { return p.size[0] * p.size[1] * p.size[2]; }

STN_INLINE Floats square_root(Floats x) {
#if defined(STN_AVX512) || defined(STN_AVX2)
  return STN_X86(sqrt_ps)(x);
#elif defined(STN_NEON)
  return vsqrtq_f32(x);
#else
  return Floats{sqrtf(x[0])};
#endif
}

// Sets values below 1e-15 in magnitude to zero. Repeated blurring would otherwise produce subnormal
// numbers, which are slow on many processors.
STN_INLINE Floats flush_tiny_values(Floats x) { return magnitude(x) < 1e-15f ? Floats{} : x; }

struct ShiftUp {
  static constexpr int from(int i, int) { return i ? i - 1 : 0; }
};

// The values of several consecutive voxels (one per vector lane), and of their previous and next
// neighbors along each axis. At the edge of the volume, a voxel is its own neighbor.
template <int D>
struct Neighborhood {
  Floats center, behind[D], ahead[D];
};

template <int D>
class NeighborReader {
 public:
  NeighborReader(const FieldParams& p, i64 z, i64 y) : width_(p.size[0]) {
    const i64 slice = width_ * p.size[1];
    behind_[1] = y > 0 ? -width_ : 0;
    ahead_[1] = y + 1 < p.size[1] ? width_ : 0;
    behind_[2] = z > 0 ? -slice : 0;
    ahead_[2] = z + 1 < p.size[2] ? slice : 0;
  }

  STN_INLINE Neighborhood<D> operator()(const float* row, i64 x, i64 count) const {
    Neighborhood<D> c;
    c.center = load<float>(row + x, count);
    c.behind[0] = x ? load<float>(row + x - 1, count) : shuffle<ShiftUp>(c.center, c.center);
    if (x + L < width_) {
      c.ahead[0] = load<float>(row + x + 1);
    } else {
      const Floats next = load<float>(row + x + 1, count - 1);
      c.ahead[0] = lane_numbers<Floats>() < float(count - 1) ? next : c.center;
    }
    STN_UNROLL
    for (int a = 1; a < D; ++a) {
      c.behind[a] = load<float>(row + x + behind_[a], count);
      c.ahead[a] = load<float>(row + x + ahead_[a], count);
    }
    return c;
  }

 private:
  i64 width_, behind_[3], ahead_[3];
};

// Calls body(z, y, start) in parallel for every row, where `start` is the flat index of the
// row's first voxel.
template <class F>
void for_each_row(const FieldParams& p, F body) {
  parallel_for(p.size[1] * p.size[2], threads_for(4.0 * voxels_of(p)), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) body(row / p.size[1], row % p.size[1], row * p.size[0]);
  });
}

// Applies a Gaussian blur to the rows that `supply` computes, and writes the result to `field`.
template <class F>
void blur_into_field(const FieldParams& p, Out field, F supply) {
  Separable<float>::gaussian(p.size, p.radius, p.sigma, kSymmetric)
      .run(1, int(p.ndim), supply, [&](const Rows<float> rows) {
        for (int c = 0; c < p.ndim; ++c) {
          float* const to = static_cast<float*>(field) + c * voxels_of(p) + rows.start;
          for_each_vector<L>(p.size[0], [&](i64 x, i64 count) STN_LAMBDA {
            store(to + x, flush_tiny_values(rows.get(c, x)), count);
          });
        }
      });
}

template <int D>
void displace_in(const FieldParams& p, const float* image, const float* field, const float* matrix,
                 float* warped) {
  constexpr int kRows = 1 << (D - 1);
  for_each_row(p, [&](i64 z, i64 y, i64 start) {
    const i64 voxels = voxels_of(p);
    const i32 stride[3] = {1, i32(p.image_size[0]), i32(p.image_size[0] * p.image_size[1])};
    const bool zeros = p.zeros;
    const float* row[kRows];
    for (int k = 0; k < kRows; ++k) row[k] = image + k % 2 * stride[1] + k / 2 * stride[2];
    float m[D][D + 1], last[D];
    memcpy(m, matrix, sizeof m);
    for (int a = 0; a < D; ++a) last[a] = float(p.image_size[a] - 1);
    const float* const from = field + start;
    float* const to = warped + start;
    for_each_vector<L>(p.size[0], [&](i64 x, i64 count) STN_LAMBDA {
      Floats point[3] = {lane_numbers<Floats>() + float(x), splat<Floats>(float(y)),
                         splat<Floats>(float(z))};
      STN_UNROLL
      for (int a = 0; a < D; ++a) point[a] += load<float>(from + a * voxels + x, count);
      Floats fraction[D], beyond{}, value[2 * kRows];
      Vec<i32> offset{};
      STN_UNROLL
      for (int a = 0; a < D; ++a) {
        Floats coordinate = splat<Floats>(m[a][D]);
        STN_UNROLL
        for (int b = 0; b < D; ++b)
          coordinate = mul_add(point[b], splat<Floats>(m[a][b]), coordinate);
        // The clamp also replaces NaN with 0, so the offset always stays inside the image.
        const Floats inside = smaller(larger(coordinate, Floats{}), splat<Floats>(last[a]));
        const Floats cell = smaller(round_down(inside), splat<Floats>(last[a] - 1));
        beyond = larger(beyond, magnitude(coordinate - inside));
        fraction[a] = inside - cell;
        offset += to_index(cell) * stride[a];
      }
      gather_pairs<float>(row, offset, value);
      STN_UNROLL
      for (int a = 0; a < D; ++a) {
        STN_UNROLL
        for (int k = 0; k < kRows >> a; ++k) {
          value[k] = mul_add(value[2 * k + 1] - value[2 * k], fraction[a], value[2 * k]);
        }
      }
      if (zeros) value[0] = beyond > 0.5f ? Floats{} : value[0];
      store(to + x, value[0], count);
    });
  });
}

template <int D>
void force_in(const FieldParams& p, const float* score_grad, const float* warped,
              const float* target, const float* weights, Out result) {
  blur_into_field(p, result, [&](const Rows<float> rows) {
    const NeighborReader<D> read(p, rows.z, rows.y);
    const float difference = float(p.difference);
    const float gain[3] = {float(p.gain[0]), float(p.gain[1]), float(p.gain[2])};
    const float *score_grads = score_grad + rows.start, *values = warped + rows.start,
                *targets = target + rows.start, *row_weights = weights + rows.start;
    for_each_vector<L>(p.size[0], [&](i64 x, i64 count) STN_LAMBDA {
      const Neighborhood<D> c = read(values, x, count);
      const Floats residual = load<float>(targets + x, count) - c.center;
      const Floats strength = (load<float>(score_grads + x, count) + residual * difference) *
                              load<float>(row_weights + x, count);
      STN_UNROLL
      for (int a = 0; a < D; ++a) rows.set(a, x, (c.ahead[a] - c.behind[a]) * gain[a] * strength);
    });
  });
}

template <int D>
void advect_in(const FieldParams& p, const float* field, const float* force, float softness,
               Out result) {
  blur_into_field(p, result, [&](const Rows<float> rows) {
    const NeighborReader<D> read(p, rows.z, rows.y);
    const i64 voxels = voxels_of(p);
    const float gain[3] = {float(p.gain[0]), float(p.gain[1]), float(p.gain[2])};
    const float *forces = force + rows.start, *fields = field + rows.start;
    const Floats soft = splat<Floats>(softness);
    for_each_vector<L>(p.size[0], [&](i64 x, i64 count) STN_LAMBDA {
      Floats step[D], square = soft;
      STN_UNROLL
      for (int a = 0; a < D; ++a) {
        step[a] = load<float>(forces + a * voxels + x, count);
        square = mul_add(step[a], step[a], square);
      }
      const Floats scale = 1.f / square_root(square);
      STN_UNROLL
      for (int a = 0; a < D; ++a) step[a] *= scale * gain[a];
      STN_UNROLL
      for (int component = 0; component < D; ++component) {
        const Neighborhood<D> c = read(fields + component * voxels, x, count);
        Floats sum = c.center + step[component];
        STN_UNROLL
        for (int a = 0; a < D; ++a) {
          const Floats neighbor = step[a] > 0 ? c.ahead[a] : c.behind[a];
          sum = mul_add(neighbor - c.center, magnitude(step[a]), sum);
        }
        rows.set(component, x, sum);
      }
    });
  });
}

template <int D>
void least_jacobian_in(const FieldParams& p, const float* field, float* result) {
  for_each_row(p, [&](i64 z, i64 y, i64 start) {
    const NeighborReader<D> read(p, z, y);
    const i64 voxels = voxels_of(p);
    for_each_vector<L>(p.size[0], [&](i64 x, i64 count) STN_LAMBDA {
      // The one-sided finite differences of the mapping x -> x + field(x), indexed as
      // [axis][side][component]. Side 0 is the backward difference, and side 1 the forward one.
      Floats edge[D][2][D];
      STN_UNROLL
      for (int component = 0; component < D; ++component) {
        const Neighborhood<D> c = read(field + component * voxels + start, x, count);
        STN_UNROLL
        for (int a = 0; a < D; ++a) {
          edge[a][0][component] = c.center - c.behind[a] + float(a == component);
          edge[a][1][component] = c.ahead[a] - c.center + float(a == component);
        }
      }
      Floats least = splat<Floats>(std::numeric_limits<float>::infinity());
      STN_UNROLL
      for (int cell = 0; cell < 1 << D; ++cell) least = smaller(least, cell_volume<D>(edge, cell));
      store(result + start + x, least, count);
    });
  });
}

template <int D>
void edge_directions_in(const FieldParams& p, const float* image, const float* weights,
                        float* result) {
  const i64 voxels = voxels_of(p), rows = p.size[1] * p.size[2];
  // Calls use(index, count, gradient, square of its length, weight) for each vector of one row.
  const auto for_each_gradient = [&](i64 z, i64 y, i64 start, auto use) STN_LAMBDA {
    const NeighborReader<D> read(p, z, y);
    const float gain[3] = {float(p.gain[0]), float(p.gain[1]), float(p.gain[2])};
    for_each_vector<L>(p.size[0], [&](i64 x, i64 count) STN_LAMBDA {
      const Neighborhood<D> c = read(image + start, x, count);
      Floats gradient[3] = {}, square{};
      STN_UNROLL
      for (int a = 0; a < D; ++a) {
        gradient[a] = (c.ahead[a] - c.behind[a]) * gain[a];
        square = mul_add(gradient[a], gradient[a], square);
      }
      use(start + x, count, gradient, square, load<float>(weights + start + x, count));
    });
  };
  // Each row has its own sums, so that the mean doesn't depend on the number of threads.
  const Scratch<float> sums(2 * rows);
  for_each_row(p, [&](i64 z, i64 y, i64 start) {
    Floats energy{}, count{};
    for_each_gradient(z, y, start, [&](i64, i64, const Floats*, Floats square, Floats weight) {
      energy = mul_add(square, weight, energy);
      count += weight;
    });
    sums.data()[z * p.size[1] + y] = sum_lanes(energy);
    sums.data()[z * p.size[1] + y + rows] = sum_lanes(count);
  });
  double energy = 0, count = 1e-9;
  for (i64 row = 0; row < rows; ++row) energy += sums.data()[row], count += sums.data()[row + rows];
  const float mean = float(energy / count + 1e-12);
  const auto write = [=](i64 i, i64 count, const Floats* g, Floats square,
                         Floats weight) STN_LAMBDA {
    const Floats scale = weight / (square + mean);
    const Floats channels[5] = {(g[0] * g[0] - g[1] * g[1]) * 0.5f, g[0] * g[1], g[0] * g[2],
                                g[1] * g[2], (3.f * g[2] * g[2] - square) * 0.28867513f};
    STN_UNROLL
    for (int c = 0; c < (D == 2 ? 2 : 5); ++c)
      store(result + c * voxels + i, channels[c] * scale, count);
  };
  for_each_row(p, [&](i64 z, i64 y, i64 start) { for_each_gradient(z, y, start, write); });
}

}  // namespace

void displace(const FieldParams& p, In image, In field, In matrix, Out warped) {
  (p.ndim == 2 ? displace_in<2> : displace_in<3>)(p, floats(image), floats(field), floats(matrix),
                                                  static_cast<float*>(warped));
}

void force(const FieldParams& p, In score_grad, In warped, In target, In weights, Out result) {
  (p.ndim == 2 ? force_in<2> : force_in<3>)(p, floats(score_grad), floats(warped), floats(target),
                                            floats(weights), result);
}

void advect(const FieldParams& p, In field, In force, In softness, Out result) {
  (p.ndim == 2 ? advect_in<2> : advect_in<3>)(p, floats(field), floats(force), *floats(softness),
                                              result);
}

void least_jacobian(const FieldParams& p, In field, Out result) {
  (p.ndim == 2 ? least_jacobian_in<2> : least_jacobian_in<3>)(p, floats(field),
                                                              static_cast<float*>(result));
}

void edge_directions(const FieldParams& p, In image, In weights, Out result) {
  (p.ndim == 2 ? edge_directions_in<2> : edge_directions_in<3>)(p, floats(image), floats(weights),
                                                                static_cast<float*>(result));
}

}  // namespace stn
