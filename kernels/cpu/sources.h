// Computes where each output point lies in the input image, for one tile (a block of points) at a
// time. These coordinates come from a grid or a matrix, which is called their "source". The
// backward pass converts the gradient of the coordinates to the gradient of that grid or matrix.
#pragma once

#include <vector>

#include "cpu/memory.h"
#include "cpu/threads.h"
#include "cpu/tiles.h"

namespace stn {

// Shuffle patterns for 3D points. SplitTriples converts three vectors of interleaved (x, y, z)
// triples to one vector of x, one of y and one of z. JoinTriples does the reverse. Each output
// vector needs two shuffles, because a shuffle has only two inputs.
template <int A, bool Second>
struct SplitTriples {
  static constexpr int from(int i, int n) {
    const int at = 3 * i + A;
    if (Second) return at < 2 * n ? i : at - n;
    return at < 2 * n ? at : 0;
  }
};
template <int Part, bool Second>
struct JoinTriples {
  static constexpr int from(int i, int n) {
    const int point = (Part * n + i) / 3, a = (Part * n + i) % 3;
    if (Second) return a == 2 ? n + point : i;
    return a == 1 ? n + point : point;
  }
};

// Loads the grid entries of a tile (a block of output points) from batch item n. For each vector r
// of points and each axis a, it sets tile.point[r][a] to finish(entry, r, a). Set `Prefetch` to
// false if the caller will prefetch the next tile's entries itself, with tile.prefetch_entries.
template <bool Prefetch = true, class R, int D, class F>
STN_INLINE void load_grid(const SourceParams& p, const void* grid, i64 n, Tile<R, D>& tile,
                          F finish) {
  using V = Vec<R>;
  constexpr int L = kLanes<R>;
  with_float(p.dtype, [&](auto tag) STN_LAMBDA {
    using T = typename decltype(tag)::type;
    const i64 step = p.stride[1], component = p.stride[2], ahead = tile.ahead * step;
    const T* item = static_cast<const T*>(grid) + n * p.stride[0];
    const bool interleaved = step == D && component == 1;
    tile.next_entries = interleaved ? reinterpret_cast<const char*>(item + ahead) : nullptr;
    tile.entry_bytes = D * sizeof(T);
    for (int r = 0, runs = tile.runs; r < runs; ++r) {
      const T* from = item + tile.first[r] * step;
      const int count = tile.count[r];
      V entry[D];
      if (interleaved && count == L) {
        V part[D];
        STN_UNROLL
        for (int i = 0; i < D; ++i) {
          if (Prefetch && i * L * sizeof(T) % 64 == 0) __builtin_prefetch(from + ahead + i * L);
          part[i] = load<R>(from + i * L);
        }
        for_each_constant<D>([&](auto a) STN_LAMBDA {
          if constexpr (D == 2) {
            entry[a] = shuffle<EverySecond<a>>(part[0], part[1]);
          } else {
            entry[a] = shuffle<SplitTriples<a, true>>(
                shuffle<SplitTriples<a, false>>(part[0], part[1]), part[2]);
          }
        });
      } else {
        STN_UNROLL
        for (int a = 0; a < D; ++a) {
          __builtin_prefetch(from + ahead + a * component);
          entry[a] = load_strided<R>(from + a * component, step, count);
        }
      }
      STN_UNROLL
      for (int a = 0; a < D; ++a) tile.point[r][a] = finish(entry[a], r, a);
    }
  });
}

// Writes the grid entries of a tile (a block of output points) into batch item n of a contiguous
// grid. For each vector r of points, point_of(r, point) must fill `point` with the values to write.
template <class R, int D, class F>
STN_INLINE void store_grid(const SourceParams& p, void* grid, i64 n, const Tile<R, D>& tile,
                           F point_of) {
  with_float(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const i64 points = p.size[0] * p.size[1] * p.size[2];
    const bool planar = p.planar_grad;
    T* item = static_cast<T*>(grid) + n * points * D;
    for (int r = 0, runs = tile.runs; r < runs; ++r) {
      const int count = tile.count[r];
      Vec<R> point[D];
      point_of(r, point);
      if (planar) {
        STN_UNROLL
        for (int a = 0; a < D; ++a) store(item + a * points + tile.first[r], point[a], count);
        continue;
      }
      T* to = item + tile.first[r] * D;
      __builtin_prefetch(to + tile.ahead * D, 1);
      for_each_constant<D>([&](auto i) STN_LAMBDA {
        Vec<R> part;
        if constexpr (D == 2) {
          part = shuffle<Zip<i>>(point[0], point[1]);
        } else {
          part = shuffle<JoinTriples<i, true>>(shuffle<JoinTriples<i, false>>(point[0], point[1]),
                                               point[2]);
        }
        store(to + i * kLanes<R>, part, count * D - i * kLanes<R>);
      });
    }
  });
}

inline int matrix_rows(const SourceParams& p) { return int(p.ndim) + (p.kind == kProjective); }

template <class R, int D>
Matrix<R, D> load_matrix(const SourceParams& p, const void* theta, i64 n) {
  Matrix<R, D> matrix{};
  with_float(p.dtype, [&](auto tag) {
    const auto* item = static_cast<const typename decltype(tag)::type*>(theta) + n * p.stride[0];
    for (int i = 0; i < matrix_rows(p); ++i) {
      for (int j = 0; j <= D; ++j) {
        matrix.entry[i][j] =
            matrix_entry<R>(p, i, j, read<double>(item + i * p.stride[1] + j * p.stride[2]));
      }
    }
  });
  for (int a = 0; a < D; ++a) matrix.shift[a] = R(p.shift[a]);
  return matrix;
}

// Returns whether every entry of a 2D affine matrix is finite.
inline bool is_finite(const Matrix<float, 2>& m) {
  float total = 0;
  for (int k = 0; k < 6; ++k) total += m.entry[k / 3][k % 3];
  return total - total == 0;
}

// Holds the current tile (a block of output points), and computes the points' pixel coordinates in
// the input image. Each thread has its own instance.
template <class R, int D>
class Coordinates {
 public:
  using V = Vec<R>;

  Coordinates(const SampleParams& p, const Tiling<R, D>& tiling, const void* source)
      : p_(p), tiling_(tiling), source_(source) {}

  // Makes tile t of batch item n the current tile, and computes its coordinates.
  __attribute__((noinline)) void move_to(i64 n, i64 t) {
    const SourceParams& source = p_.source;
    if (source.batch == 1) n = 0;
    if (n == item_ && t == index_) return;
    if (source.kind == kAffine) {
      tiling_.walk(t, tile, [&, m = matrix_of(n)](int r, const V(&position)[D]) STN_LAMBDA {
        STN_UNROLL
        for (int a = 0; a < D; ++a) tile.position[r][a] = position[a];
        m.affine(position, tile.point[r]);
      });
    } else {
      if (t != index_) tiling_.lay_out(t, tile, source.kind != kGrid);
      if (source.kind == kProjective) {
        const Matrix<R, D> m = matrix_of(n);
        for (int r = 0, runs = tile.runs; r < runs; ++r)
          m.projective(tile.position[r], tile.point[r]);
      } else {
        read_grid(n);
      }
    }
    item_ = n, index_ = t;
  }

  // Calls body(r, point) for each vector r of output points in tile t of batch item n. `point`
  // holds their coordinates in the input image. If the coordinates come from an affine matrix, they
  // are stored in `tile` only if `must_store` is true, because keeping them in registers is twice
  // as fast.
  template <class F>
  STN_INLINE void for_each_run(i64 n, i64 t, bool must_store, F body) {
    if (p_.source.kind == kAffine && !must_store) {
      index_ = -1;
      tiling_.walk(t, tile, [&, m = matrix_of(n)](int r, const V(&position)[D]) STN_LAMBDA {
        V point[D];
        m.affine(position, point);
        body(r, point);
      });
      return;
    }
    move_to(n, t);
    for (int r = 0, runs = tile.runs; r < runs; ++r) {
      tile.prefetch_entries(r);
      body(r, tile.point[r]);
    }
  }

  const Matrix<R, D>& matrix_of(i64 n) {
    if (p_.source.batch == 1) n = 0;
    if (n != matrix_item_) matrix = load_matrix<R, D>(p_.source, source_, matrix_item_ = n);
    return matrix;
  }

  Tile<R, D> tile;
  Matrix<R, D> matrix{};

 private:
  void read_grid(i64 n) {
    const SourceParams& source = p_.source;
    const bool offsets = source.kind == kOffsets, nearest = p_.taps == 1 && !offsets;
    Axis<R> axis[D];
    R scale[D], origin[D];
    for (int a = 0; a < D; ++a) {
      axis[a] = image_axis<R>(p_, a);
      scale[a] = R(source.scale[a]);
      origin[a] = offsets ? output_center<R>(source, a) : R(source.shift[a]);
    }
    load_grid<false>(source, source_, n, tile, [&](Vec<R> entry, int r, int a) STN_LAMBDA {
      const Vec<R> shift = offsets ? tile.position[r][a] + origin[a] : splat<Vec<R>>(origin[a]);
      if (nearest) entry = rounded_like_torch(entry, origin[a]);
      return grid_to_pixel(entry, scale[a], shift, axis[a]);
    });
  }

  const SampleParams& p_;
  const Tiling<R, D>& tiling_;
  const void* source_;
  i64 item_ = -1, index_ = -1, matrix_item_ = -1;
};

// Accumulates the gradient of the matrix that maps output positions to input pixel coordinates
// (called M in the comment on SourceParams). The points of one tile (a block of output points) are
// summed in float or double, whichever the kernel computes in. The totals of the tiles are always
// summed in double, so that large images lose no precision.
template <int D>
struct MatrixGradient {
  double sum[D + 1][D + 1] = {};

  // Adds the contribution of one tile (a block of output points) to the gradient of matrix rows
  // [first, first + Rows). The forward pass multiplies row i of the matrix by each point's
  // position. grad[r][i] is the gradient with respect to that product, for the r-th vector of
  // points.
  template <int Rows, class R, int N>
  void add_rows(int first, const Tile<R, D>& tile, const Vec<R> (*grad)[N]) {
    using V = Vec<R>;
    V total[Rows][D + 1] = {};
    for (int r = 0, runs = tile.runs; r < runs; ++r) {
      STN_UNROLL
      for (int i = 0; i < Rows; ++i) {
        V g = grad[r][first + i];
        if (tile.count[r] < kLanes<R>) g = lane_numbers<V>() < R(tile.count[r]) ? g : V{};
        add_row_gradient<D>(g, tile.position[r], total[i]);
      }
    }
    STN_UNROLL
    for (int k = 0; k < Rows * (D + 1); ++k) {
      sum[first + k / (D + 1)][k % (D + 1)] += sum_lanes(total[k / (D + 1)][k % (D + 1)]);
    }
  }

  void add(const MatrixGradient& other) {
    for (int i = 0; i <= D; ++i) {
      for (int j = 0; j <= D; ++j) sum[i][j] += other.sum[i][j];
    }
  }

  void store(const SourceParams& p, void* theta_grad, i64 n) const {
    with_float(p.dtype, [&](auto tag) {
      auto* to =
          static_cast<typename decltype(tag)::type*>(theta_grad) + n * matrix_rows(p) * (D + 1);
      for (int i = 0; i < matrix_rows(p); ++i) {
        for (int j = 0; j <= D; ++j) write(to++, sum[i][j] * p.factor[i][j]);
      }
    });
  }
};

// Computes the gradient of the transform matrices (theta) by summing over tiles (blocks of output
// points). Each thread calls make_worker() to get a function add_tile(n, t, gradient), which adds
// the contribution of tile t to the gradient of matrix n. The tiles of one matrix are split among
// threads only if the batch is small. The partial sums are then added in a fixed order, so the
// result is deterministic.
template <int D, class F>
void reduce_to_matrices(const SourceParams& p, i64 tiles, int threads, void* theta_grad,
                        F make_worker) {
  const i64 parts = threads > 1 && p.batch < 4 * threads ? smaller<i64>(tiles, 4 * threads) : 1;
  std::vector<MatrixGradient<D>> partial(parts > 1 ? p.batch * parts : 0);
  parallel_for(p.batch * parts, threads, [&](i64 begin, i64 end) {
    auto add_tile = make_worker();
    for (i64 task = begin; task < end; ++task) {
      const i64 n = task / parts, part = task % parts, stop = part_start(tiles, parts, part + 1);
      MatrixGradient<D> gradient;
      for (i64 t = part_start(tiles, parts, part); t < stop; ++t) add_tile(n, t, gradient);
      if (parts > 1)
        partial[task] = gradient;
      else
        gradient.store(p, theta_grad, n);
    }
  });
  for (i64 n = 0; parts > 1 && n < p.batch; ++n) {
    for (i64 part = 1; part < parts; ++part) partial[n * parts].add(partial[n * parts + part]);
    partial[n * parts].store(p, theta_grad, n);
  }
}

}  // namespace stn
