// The fast path of anti-aliased sampling, for grids that shrink the image by the same factor
// everywhere, as an affine matrix does. All points of a batch item then read the same two mipmap
// levels, so the sampler without anti-aliasing can process each level as an ordinary image.
#pragma once

#include "cpu/kernels.h"
#include "cpu/memory.h"

#include "common/mipmap.h"

namespace stn {

inline bool has_uniform_footprint(const MipParams& p) {
  bool eligible = !p.per_point && !p.offsets && p.mipmap_length < 1 << 30;
  for (int a = 0; a < p.ndim; ++a)
    eligible &= p.padding[a] != kReflect && larger(p.size[a], p.image_size[a]) < 1 << 21;
  return eligible;
}

// Samples two mipmap levels and blends the results, for batch item n of the output. The class also
// computes the gradients of this operation.
template <class R, int D>
class UniformBlend {
 public:
  UniformBlend(const MipParams& p, i64 n, In plain, In mipmap, In grid, In footprints)
      : p_(p),
        points_(points_of(p)),
        values_(p.channels * points_),
        n_(n),
        plain_(static_cast<const R*>(plain) + n * values_),
        planes_(static_cast<const R*>(mipmap) + plane_of(p, n, 0)),
        grid_(grid_of<R, D>(p, static_cast<const R*>(grid), n).entries),
        blend_(p, static_cast<const R*>(footprints)[p.grid_batch == 1 ? 0 : n]) {}

  void blend(Out output) {
    R* out = static_cast<R*>(output) + n_ * values_;
    if (!blend_.blurred) return void(memcpy(out, plain_, values_ * sizeof(R)));
    const R *lower = sampled(0), *upper = sampled(1), first = blend_.fraction[0],
            second = blend_.fraction[1];
    for (i64 i = 0; i < values_; ++i)
      out[i] = add_weighted(second, upper[i], add_weighted(first, lower[i], R(0)));
  }

  void differentiate(In grads, Out plain_grad, Out grid_grad, Out footprint_grad) {
    const R* grad = static_cast<const R*>(grads) + n_ * values_;
    R* item_plain_grad = static_cast<R*>(plain_grad) + n_ * values_;
    R* item_grid_grad = static_cast<R*>(grid_grad) + n_ * points_ * D;
    R* item_footprint_grad = static_cast<R*>(footprint_grad) + n_ * points_;
    const R plain_weight = !blend_.blurred ? 1 : blend_.lower == 0 ? blend_.fraction[0] : 0;
    for (i64 i = 0; i < values_; ++i)
      item_plain_grad[i] = add_weighted(plain_weight, grad[i], R(0));
    memset(item_grid_grad, 0, points_ * D * sizeof(R));
    memset(item_footprint_grad, 0, points_ * sizeof(R));

    for (int k = 0; blend_.blurred && k < 2; ++k) {
      const R *values = sampled(k), fraction = blend_.fraction[k];
      const R slope = k ? blend_.per_footprint : -blend_.per_footprint;
      for (i64 start = 0; slope != 0 && start < values_; start += points_) {
        for (i64 i = 0; i < points_; ++i) {
          const R value = values[start + i];
          item_footprint_grad[i] +=
              fraction != 0 || value - value == 0 ? slope * grad[start + i] * value : 0;
        }
      }
      if (blend_.lower + k == 0 || fraction == 0) continue;
      const Level<D> level(p_, blend_.lower + k);
      R* level_grid_grad = scratch_[k].reserve(points_ * D);
      sample_source_grad(sampler_params(level), grad, planes_ + level.offset, grid_,
                         level_grid_grad);
      for (i64 i = 0; i < points_ * D; ++i) item_grid_grad[i] += fraction * level_grid_grad[i];
    }
  }

 private:
  // Returns the values sampled from the finer (k = 0) or coarser (k = 1) of the two mipmap levels.
  const R* sampled(int k) {
    if (blend_.lower + k == 0) return plain_;
    const Level<D> level(p_, blend_.lower + k);
    R* values = scratch_[k].reserve(values_);
    sample(sampler_params(level), planes_ + level.offset, grid_, values);
    return values;
  }

  // Returns the parameters for `sample`, the kernel without anti-aliasing, to read a mipmap level.
  SampleParams sampler_params(const Level<D>& level) const {
    SampleParams s{};
    SourceParams& source = s.source;
    source.ndim = D, source.kind = kGrid, source.use_double = sizeof(R) == 8;
    source.stride[1] = D, source.stride[2] = 1;
    s.dtype = source.dtype = p_.dtype;
    s.batch = s.image_batch = source.batch = 1;
    s.channels = p_.channels, s.image_channel_stride = p_.channels > 1 ? p_.mipmap_length : 0;
    s.out_channel_stride = points_, s.out_point_stride = 1;
    s.taps = 2, s.fill = p_.fill, s.undefined = NAN;
    for (i64 a = 0, stride = 1; a < 3; stride *= s.image_size[a++]) {
      s.image_size[a] = a < D ? level.size[a] : 1;
      s.image_stride[a] = a < D ? stride : 0;
      s.padding[a] = p_.padding[a];
      const double shrink = double(s.image_size[a]) / double(p_.image_size[a]);
      source.size[a] = p_.size[a];
      source.scale[a] = p_.scale[a] * shrink;
      source.shift[a] = (p_.shift[a] + 0.5) * shrink - 0.5;
    }
    return s;
  }

  const MipParams& p_;
  i64 points_, values_, n_;
  const R *plain_, *planes_, *grid_;
  LevelBlend<R> blend_;
  Scratch<R> scratch_[2];
};

}  // namespace stn
