// affine_grid and its gradient. They reuse the sampler's code for computing coordinates from a
// matrix, but read no image.
#include "cpu/kernels.h"
#include "cpu/sources.h"

namespace stn {
namespace {

// A tile (a block of output points) whose positions are in normalized units instead of pixels.
template <class R, int D>
class NormalizedTile {
 public:
  NormalizedTile(const SourceParams& p, const Tiling<R, D>& tiling) : p_(p), tiling_(tiling) {}

  Tile<R, D>& move_to(i64 t) {
    if (t == index_) return tile_;
    index_ = t;
    tiling_.lay_out(t, tile_);
    // The compiler can keep a local copy in registers, because the stores below cannot alias it.
    const SourceParams p = p_;
    for (int a = 0; a < D; ++a) {
      for (int r = 0, runs = tile_.runs; r < runs; ++r) {
        tile_.position[r][a] = normalized_position<R>(p, a, tile_.position[r][a]);
      }
    }
    return tile_;
  }

 private:
  const SourceParams& p_;
  const Tiling<R, D>& tiling_;
  Tile<R, D> tile_;
  i64 index_ = -1;
};

template <class R, int D>
void forward(const SourceParams& p, In theta, Out grid) {
  const Tiling<R, D> tiling(p, false);
  const i64 tiles = tiling.tiles();
  parallel_for(p.batch * tiles, threads_for(0.5 * p.batch * tiling.points()),
               [&](i64 begin, i64 end) {
                 NormalizedTile<R, D> positions(p, tiling);
                 for (i64 task = begin; task < end; ++task) {
                   const i64 n = task / tiles;
                   const Matrix<R, D> matrix = load_matrix<R, D>(p, theta, n);
                   const Tile<R, D>& tile = positions.move_to(task % tiles);
                   store_grid(p, grid, n, tile, [&](int r, Vec<R>(&point)[D]) STN_LAMBDA {
                     matrix.affine(tile.position[r], point);
                   });
                 }
               });
}

// Computes the gradient of theta. In this kernel, p.stride holds the strides of `grad`, not those
// of theta.
template <class R, int D>
void backward(const SourceParams& p, In grad, Out theta_grad) {
  const Tiling<R, D> tiling(p, false);
  const int threads = threads_for(0.5 * p.batch * tiling.points());
  reduce_to_matrices<D>(p, tiling.tiles(), threads, theta_grad, [&] {
    return [&, positions = NormalizedTile<R, D>(p, tiling)](i64 n, i64 t,
                                                            MatrixGradient<D>& sum) mutable {
      Tile<R, D>& tile = positions.move_to(t);
      load_grid(p, grad, n, tile, [](Vec<R> entry, int, int) STN_LAMBDA { return entry; });
      sum.template add_rows<D>(0, tile, tile.point);
    };
  });
}

}  // namespace

void affine_grid(const SourceParams& p, In theta, Out grid) {
  with_precision_and_rank(p,
                          [&](auto real, auto d) { forward<decltype(real), d>(p, theta, grid); });
}

void affine_grid_grad(const SourceParams& p, In grad, Out theta_grad) {
  with_precision_and_rank(
      p, [&](auto real, auto d) { backward<decltype(real), d>(p, grad, theta_grad); });
}

}  // namespace stn
