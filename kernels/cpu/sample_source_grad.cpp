// The gradient of the sampler's grid or matrix. A matrix's is reduced tile by tile, with no grid.
#include "cpu/kernels.h"
#include "cpu/tile_gradient.h"

namespace stn {
namespace {

template <class S>
void backward(const SampleParams& p, In grad, In image, In source, Out source_grad) {
  using R = typename S::R;
  constexpr int D = S::D;
  const Tiling<R, D> tiling(p.source, true);
  const int threads = threads_for(1.5 * sampling_cycles(p));
  const i64 tiles = tiling.tiles();

  if (p.source.kind >= kAffine) {
    const i64 block = channels_per_pass(p), blocks = ceil_div(p.channels, block);
    return reduce_to_matrices<D>(p.source, blocks * tiles, threads, source_grad, [&] {
      return [&, worker = TileGradient<S>(p, tiling, grad, image, source)](
                 i64 s, i64 t, MatrixGradient<D>& sum) mutable {
        const i64 first = t / tiles * block;
        worker.compute(s, t % tiles, first, smaller(first + block, p.channels));
        worker.add_to(sum);
      };
    });
  }

  parallel_for(p.source.batch * tiles, threads, [&](i64 begin, i64 end) {
    TileGradient<S> worker(p, tiling, grad, image, source);
    for (i64 task = begin; task < end; ++task) {
      const i64 s = task / tiles;
      worker.compute(s, task % tiles, 0, p.channels);
      worker.store(source_grad, s);
    }
  });
}

}  // namespace

void sample_source_grad(const SampleParams& p, In grad, In image, In source, Out source_grad) {
  with_sampler(
      p, [&](auto sampler) { backward<decltype(sampler)>(p, grad, image, source, source_grad); });
}

}  // namespace stn
