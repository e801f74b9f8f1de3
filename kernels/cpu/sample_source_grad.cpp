// The sampler's gradient with respect to its grid or matrix. A matrix's gradient is summed over one
// block of output points (a tile) at a time, without creating a grid.
#include "cpu/affine_gradient.h"
#include "cpu/feature_map_grads.h"
#include "cpu/image_window.h"
#include "cpu/kernels.h"
#include "cpu/tile_gradient.h"

namespace stn {
namespace {

// Computes the gradient with respect to the sampling coordinates, for a block of output points (a
// tile). It uses the fast path in image_window.h where possible, and the general sampler otherwise.
// Each thread has its own instance of this struct.
template <class S>
struct SourceGradWorker : TileGradient<S> {
  WindowOf<S> window;
  In out_grad;

  SourceGradWorker(const SampleParams& p, const WindowPlan& plan,
                   const Tiling<typename S::R, S::D>& tiling, In grad, In image, In source)
      : TileGradient<S>(p, tiling, grad, image, source),
        window(p, plan, tiling, image),
        out_grad(grad) {}

  void compute(i64 s, i64 t, i64 first, i64 end) {
    if (!window.differentiate(this->coordinates, s, t, first, end, out_grad, this->grad))
      TileGradient<S>::compute(s, t, first, end);
  }
};

template <class S>
void backward(const SampleParams& p, In grad, In image, In source, Out source_grad) {
  constexpr int D = S::D;
  // Allow the fast path (image_window.h) only if each image has its own grid or matrix. That path
  // samples from a copy of one image at a time, so it cannot sum over several images. For a grid's
  // gradient, also require that the copy holds all channels at once. With many channels, copying
  // takes longer than it saves.
  const bool is_matrix = p.source.kind >= kAffine;
  const WindowPlan plan(p, p.source.batch == p.batch && p.channels < kManyChannels &&
                               (is_matrix || WindowPlan(p).channels >= p.channels));
  const Tiling<typename S::R, D> tiling(p.source, true, plan.patches);
  const int threads = threads_for(1.5 * sampling_cycles(p));
  const i64 tiles = tiling.tiles();

  if (is_matrix) {
    const i64 block = plan.channels, blocks = ceil_div(p.channels, block);
    return reduce_to_matrices<D>(p.source, blocks * tiles, threads, source_grad, [&] {
      return [&, worker = SourceGradWorker<S>(p, plan, tiling, grad, image, source)](
                 i64 s, i64 t, MatrixGradient<D>& sum) mutable {
        const i64 first = t / tiles * block;
        worker.compute(s, t % tiles, first, smaller(first + block, p.channels));
        worker.add_to(sum);
      };
    });
  }

  parallel_for(p.source.batch * tiles, threads, [&](i64 begin, i64 end) {
    SourceGradWorker<S> worker(p, plan, tiling, grad, image, source);
    for (i64 task = begin; task < end; ++task) {
      const i64 s = task / tiles;
      worker.compute(s, task % tiles, 0, p.channels);
      worker.store(source_grad, s);
    }
  });
}

}  // namespace

void sample_source_grad(const SampleParams& p, In grad, In image, In source, Out source_grad) {
  if (affine_gradient(p, grad, image, source, source_grad)) return;
  if (feature_map_source_grad(p, grad, image, source, source_grad)) return;
  with_read_only_sampler(
      p, [&](auto sampler) { backward<decltype(sampler)>(p, grad, image, source, source_grad); });
}

void sample_regions_source_grad(const SampleParams& p, In grad, In image, In source, In index,
                                Out source_grad) {
  sample_source_grad(with_index(p, index), grad, image, source, source_grad);
}

}  // namespace stn
