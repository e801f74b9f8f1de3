#include "cpu/feature_maps.h"

#include "cpu/stencil.h"
#include "cpu/transpose.h"

namespace stn {

#if defined(STN_AVX512) || defined(STN_AVX2) || defined(STN_NEON)

namespace {

constexpr int L = kLanes<float>;
// The largest number of pixels or output points. The buffers for larger maps exceed the L2 cache.
constexpr i64 kMaxPixels = 10000;

i64 output_points(const SampleParams& p) {
  return p.source.size[0] * p.source.size[1] * p.source.size[2];
}

// Samples the feature maps of one batch item at a time. Each thread has its own instance.
template <class S>
class MapSampler {
 public:
  MapSampler(const SampleParams& p, In source)
      : p_(p),
        pixels_(image_pixels(p)),
        points_(output_points(p)),
        tiling_(p.source, false),
        coordinates_(p, tiling_, source),
        cells_(pixels_ + 2),
        table_(ceil_div<i64>(points_, L)) {
    cells_.data()[pixels_] = splat<Floats>(float(p.fill));
    cells_.data()[pixels_ + 1] = splat<Floats>(float(p.undefined));
  }

  // Fills the table with the taps and weights of batch item n.
  void locate(i64 n) {
    Stencil<S>* run = table_.data();
    has_background_ = false;
    for (i64 t = 0; t < tiling_.tiles(); ++t) {
      coordinates_.move_to(n, t);
      stencils_.template find<false>(p_, coordinates_.tile);
      for (int r = 0; r < coordinates_.tile.runs; ++r, ++run) {
        *run = stencils_.run[r];
        Vec<i32>& cell = run->offset[0][0];
        if constexpr (K == 1) {
          const Vec<i32> outside = i32(pixels_) - (run->background != run->background);
          cell = run->tap_weight(0) != 0.f ? cell : outside;
        }
        cell *= i32(kCellBytes);
        has_background_ |= any_nonzero(run->background);
      }
    }
    // Move the last run back so that it ends at the last point. No store is then partial.
    if (points_ % L == 0) return;
    Stencil<S>&before = run[-2], &last = run[-1];
    const Vec<i32> lanes = lane_numbers<Vec<i32>>() + i32(points_ % L);
    last.offset[0][0] = permute(before.offset[0][0], last.offset[0][0], lanes);
    last.background = permute(before.background, last.background, lanes);
    for (int a = 0; a < D; ++a) {
      for (int k = 0; k < K; ++k)
        last.weight[a][k] = permute(before.weight[a][k], last.weight[a][k], lanes);
    }
  }

  // Samples L consecutive channels.
  void sample(const float* planes, float* out) {
    planes_to_lanes(planes, p_.image_channel_stride, pixels_, cells_.data());
    if constexpr (K == 1)
      write<false>(planes, out);
    else if (has_background_ || !write<false>(planes, out))
      write<true>(planes, out);
  }

 private:
  static constexpr int D = S::D, K = S::K;
  static constexpr i64 kCellBytes = sizeof(Floats), kLineFloats = 16;

  // Samples the transposed planes, and returns false if a result may be NaN. Only the `Careful`
  // version adds the fill value, and ignores pixels of weight 0 that are not finite.
  template <bool Careful>
  __attribute__((noinline)) bool write(const float* planes, float* out) const {
    const char* cells = reinterpret_cast<const char*>(cells_.data());
    const i64 stride = p_.out_channel_stride, row = p_.image_stride[1] * kCellBytes,
              slice = p_.image_stride[2] * kCellBytes;
    // Hardware prefetchers can't follow several short planes at once, so prefetch the next L
    // channels in memory order. Planes that fill a memory page don't need this.
    const float *next_in = planes + L * p_.image_channel_stride, *next_out = out + L * stride;
    const i64 in_per_run = pixels_ <= 1024 ? ceil_div(L * L * pixels_, points_) : 0;
    const bool prefetches_out = points_ <= 1024;
    const Stencil<S>* run = table_.data();
    Floats total{};
    for_each_full_group<L>(points_, [&](i64 first) STN_LAMBDA {
      for (i64 i = 0; i < in_per_run; i += kLineFloats) __builtin_prefetch(next_in + i, 0, 2);
      next_in += in_per_run;
      if (prefetches_out) {
        STN_UNROLL
        for (int i = 0; i < L * L; i += kLineFloats)
          __builtin_prefetch(next_out + first * L + i, 1, 2);
      }
      Floats value[L];
      STN_UNROLL
      for (int l = 0; l < L; ++l) {
        const char* corner = cells + reinterpret_cast<const u32*>(run->offset)[l];
        if constexpr (K == 1) {
          value[l] = load_raw<Floats>(corner);
        } else {
          value[l] = blend<Careful>(corner, row, slice, *run, l);
          if (l % 2) total += value[l - 1] + value[l];
        }
      }
      transpose(value);
      STN_UNROLL
      for (int l = 0; l < L; ++l) store_raw(out + first + l * stride, value[l]);
      ++run;
    });
    return !any_nan(total);
  }

  // Interpolates the point in lane `lane` of `run`, whose first tap is at `corner`.
  template <bool Careful>
  static STN_INLINE Floats blend(const char* corner, i64 row, i64 slice, const Stencil<S>& run,
                                 int lane) {
    const auto broadcast = [&](const Floats& x) STN_LAMBDA {
      return splat<Floats>(reinterpret_cast<const float*>(&x)[lane]);
    };
    Floats tap[S::kTaps], weight[D][K];
    STN_UNROLL
    for (int k = 0; k < S::kTaps; ++k)
      tap[k] = load_raw<Floats>(corner + k % 2 * kCellBytes + k / 2 % 2 * row + k / 4 * slice);
    STN_UNROLL
    for (int i = 0; i < D * K; ++i) weight[i / K][i % K] = broadcast(run.weight[i / K][i % K]);
    return interpolate<kValue, Careful>(tap, weight, weight,
                                        Careful ? broadcast(run.background) : Floats{});
  }

  const SampleParams& p_;
  i64 pixels_, points_;
  Tiling<float, D> tiling_;
  Coordinates<float, D> coordinates_;
  Stencils<S> stencils_;
  // The transposed planes, with one vector per pixel. Two more vectors follow, which nearest mode
  // reads for points outside the image and for undefined coordinates.
  Scratch<Floats> cells_;
  // The stencils of all output points. Their offsets count bytes in `cells_`.
  Scratch<Stencil<S>> table_;
  bool has_background_ = false;
};

template <class S>
void forward(const SampleParams& p, const float* images, In source, float* output) {
  const int threads = threads_for(sampling_cycles(p));
  const i64 vectors = p.channels / L, parts = parts_per_item(p.batch, threads, vectors);
  parallel_for(p.batch * parts, threads, [&](i64 begin, i64 end) {
    MapSampler<S> sampler(p, source);
    for (i64 task = begin; task < end; ++task) {
      const i64 n = task / parts, part = task % parts;
      if (task == begin || (part == 0 && p.source.batch > 1)) sampler.locate(n);
      const i64 first = part_start(vectors, parts, part) * L;
      const i64 last = part + 1 == parts ? p.channels : part_start(vectors, parts, part + 1) * L;
      const float* image = images + image_of(p, n) * p.image_batch_stride;
      float* out = output + n * p.out_batch_stride;
      for_each_full_group<L>(last - first, [&](i64 c) {
        sampler.sample(image + (first + c) * p.image_channel_stride,
                       out + (first + c) * p.out_channel_stride);
      });
    }
  });
}

bool applies(const SampleParams& p) {
  bool dense = p.out_point_stride == 1;
  for (i64 a = 0, stride = 1; dense && a < p.source.ndim; stride *= p.image_size[a++])
    dense = p.image_stride[a] == stride;
  if (!dense || p.dtype != kFloat32 || p.source.use_double) return false;
  const i64 pixels = image_pixels(p), points = output_points(p);
  const bool fills_lanes =
      p.channels >= L && 4 * p.channels >= 3 * ceil_div<i64>(p.channels, L) * L;
  // Transposing a plane pays only if the output reads enough of its pixels.
  const bool reads_enough = pixels <= 2 * p.taps * points;
  return (p.taps == 1 || can_pair(p)) && fills_lanes && reads_enough && pixels >= 4 &&
         points >= L && larger(pixels, points) <= kMaxPixels;
}

}  // namespace

bool sample_feature_maps(const SampleParams& p, In image, In source, Out output) {
  if (!applies(p)) return false;
  const auto run = [&](auto d) {
    const auto kernel =
        p.taps == 1 ? forward<Sampler<float, d, 1, false>> : forward<Sampler<float, d, 2, true>>;
    kernel(p, static_cast<const float*>(image), source, static_cast<float*>(output));
  };
  p.source.ndim == 2 ? run(std::integral_constant<int, 2>{})
                     : run(std::integral_constant<int, 3>{});
  return true;
}

#else

bool sample_feature_maps(const SampleParams&, In, In, Out) { return false; }

#endif

}  // namespace stn
