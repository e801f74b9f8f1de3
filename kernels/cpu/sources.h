// A tile's coordinates from a grid or a matrix, and the way back to their gradients.
#pragma once

#include <vector>

#include "cpu/memory.h"
#include "cpu/threads.h"
#include "cpu/tiles.h"

namespace stn {

// Shuffles between three vectors of (x, y, z) triples and one vector per component. Each result
// takes two steps, because a shuffle has two sources.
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

// Reads a tile's points from item n of a grid.
template <class R, int D>
void load_grid(const SourceParams& p, const void* grid, i64 n, Tile<R, D>& tile) {
  using V = Vec<R>;
  with_float(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const i64 step = p.stride[1], component = p.stride[2];
    const T* item = static_cast<const T*>(grid) + n * p.stride[0];
    for (int r = 0, runs = tile.runs; r < runs; ++r) {
      const T* from = item + tile.first[r] * step;
      const int count = tile.count[r];
      V* point = tile.point[r];
      if (step != D || component != 1) {
        for (int a = 0; a < D; ++a) point[a] = load_strided<R>(from + a * component, step, count);
        continue;
      }
      V part[D];
      STN_UNROLL
      for (int i = 0; i < D; ++i)
        part[i] = load<R>(from + i * kLanes<R>, count * D - i * kLanes<R>);
      for_each_constant<D>([&](auto a) STN_LAMBDA {
        if constexpr (D == 2) {
          point[a] = shuffle<EverySecond<a>>(part[0], part[1]);
        } else {
          point[a] = shuffle<SplitTriples<a, true>>(
              shuffle<SplitTriples<a, false>>(part[0], part[1]), part[2]);
        }
      });
    }
  });
}

// Writes point_of(r, point) for each run r of a tile into item n of a dense grid.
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

// Moves a tile over the output and fills in its pixel coordinates. One per thread.
template <class R, int D>
class Coordinates {
 public:
  Coordinates(const SampleParams& p, const Tiling<R, D>& tiling, const void* source)
      : p_(p), tiling_(tiling), source_(source) {}

  // To tile t of the output's item n.
  __attribute__((noinline)) void move_to(i64 n, i64 t) {
    const SourceParams& source = p_.source;
    if (source.batch == 1) n = 0;
    if (n == item_ && t == index_) return;
    if (t != index_) tiling_.lay_out(t, tile);
    if (source.kind >= kAffine && n != item_) matrix = load_matrix<R, D>(source, source_, n);
    item_ = n;
    index_ = t;

    const int runs = tile.runs;
    const Matrix<R, D> m = matrix;
    if (source.kind == kAffine) {
      for (int r = 0; r < runs; ++r) m.affine(tile.position[r], tile.point[r]);
    } else if (source.kind == kProjective) {
      for (int r = 0; r < runs; ++r) m.projective(tile.position[r], tile.point[r]);
    } else {
      load_grid(source, source_, n, tile);
      for (int a = 0; a < D; ++a) scale_grid(a);
    }
  }

  Tile<R, D> tile;
  Matrix<R, D> matrix{};

 private:
  void scale_grid(int a) {
    const Axis<R> axis = image_axis<R>(p_, a);
    const bool offsets = p_.source.kind == kOffsets;
    const R scale = R(p_.source.scale[a]);
    const auto origin =
        splat<Vec<R>>(offsets ? output_centre<R>(p_.source, a) : R(p_.source.shift[a]));
    for (int r = 0, runs = tile.runs; r < runs; ++r) {
      const Vec<R> shift = offsets ? tile.position[r][a] + origin : origin;
      tile.point[r][a] = grid_to_pixel(tile.point[r][a], scale, shift, axis);
    }
  }

  const SampleParams& p_;
  const Tiling<R, D>& tiling_;
  const void* source_;
  i64 item_ = -1, index_ = -1;
};

// The gradient of M. Tiles are summed in R and their totals in double, so large images lose
// nothing.
template <int D>
struct MatrixGradient {
  double sum[D + 1][D + 1] = {};

  // grad_of(r) is the gradient of row `row`'s product at run r.
  template <class R, class F>
  STN_INLINE void add_row(int row, const Tile<R, D>& tile, F grad_of) {
    using V = Vec<R>;
    V total[D + 1] = {};
    for (int r = 0, runs = tile.runs; r < runs; ++r) {
      V grad = grad_of(r);
      if (tile.count[r] < kLanes<R>) grad = lane_numbers<V>() < R(tile.count[r]) ? grad : V{};
      add_row_gradient<D>(grad, tile.position[r], total);
    }
    STN_UNROLL
    for (int j = 0; j <= D; ++j) sum[row][j] += sum_lanes(total[j]);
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

// Computes theta's gradient. make_worker() gives a thread its add_tile(n, t, gradient). A matrix's
// tiles are shared out only when matrices are few, and the parts are summed in a fixed order.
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
