#include "cpu/feature_maps.h"

#include "cpu/nearest_pixels.h"
#include "cpu/stencil.h"
#include "cpu/transpose.h"

namespace stn {

#if defined(STN_AVX512) || defined(STN_AVX2) || defined(STN_NEON)

namespace {

constexpr int L = kLanes<float>;
constexpr i64 kCellBytes = sizeof(Floats);

// Writes L planes of the output. value_of(run, l) must return their values at the point in lane l
// of `run`, which is an entry of the table `runs`. `planes` is the input, and is only prefetched.
template <class Run, class F>
STN_INLINE void write_planes(const SampleParams& p, const Run* runs, const float* planes,
                             float* out, F value_of) {
  constexpr i64 kLine = 16, kPage = 1024;  // in floats
  const i64 pixels = image_pixels(p), points = output_points(p), stride = p.out_channel_stride;
  // Hardware prefetchers can't follow several planes within one memory page. If the planes are that
  // short, prefetch the next L channels in memory order.
  const float *next_in = planes + L * p.image_channel_stride, *next_out = out + L * stride;
  const i64 in_per_run = pixels <= kPage ? ceil_div(L * L * pixels, points) : 0;
  for_each_full_group<L>(points, [&](i64 first) STN_LAMBDA {
    for (i64 i = 0; i < in_per_run; i += kLine) __builtin_prefetch(next_in + i, 0, 2);
    next_in += in_per_run;
    if (points <= kPage) {
      STN_UNROLL
      for (int i = 0; i < L * L; i += kLine) __builtin_prefetch(next_out + first * L + i, 1, 2);
    }
    Floats value[L];
    STN_UNROLL
    for (int l = 0; l < L; ++l) value[l] = value_of(*runs, l);
    transpose(value);
    STN_UNROLL
    for (int l = 0; l < L; ++l) store_raw(out + first + l * stride, value[l]);
    ++runs;
  });
}

// Returns the final lanes of `before`, followed by the first `count` lanes of `last`. A table uses
// this to make its last run (vector of points) end at the last point, so that no store is partial.
template <class V>
V moved_back(V before, V last, i64 count) {
  return permute(before, last, lane_numbers<Vec<i32>>() + i32(count));
}

// The taps and weights of all output points of one batch item, in linear mode.
template <int D>
class LinearTable {
 public:
  static constexpr int kRank = D;

  explicit LinearTable(const SampleParams& p) : p_(p), runs_(ceil_div<i64>(output_points(p), L)) {}

  void fill(Coordinates<float, D>& at, i64 n, i64 tiles) {
    Stencil<S>* run = runs_.data();
    has_background_ = false;
    for (i64 t = 0; t < tiles; ++t) {
      at.move_to(n, t);
      stencils_.template find<false>(p_, at.tile);
      for (int r = 0; r < at.tile.runs; ++r, ++run) {
        *run = stencils_.run[r];
        run->offset[0][0] *= i32(kCellBytes);
        has_background_ |= any_nonzero(run->background);
      }
    }
    if (const i64 count = output_points(p_) % L) {
      Stencil<S>&before = run[-2], &last = run[-1];
      last.offset[0][0] = moved_back(before.offset[0][0], last.offset[0][0], count);
      last.background = moved_back(before.background, last.background, count);
      for (int a = 0; a < D; ++a) {
        for (int k = 0; k < 2; ++k)
          last.weight[a][k] = moved_back(before.weight[a][k], last.weight[a][k], count);
      }
    }
  }

  // Samples the transposed planes in `cells`, and writes them to the planes at `out`.
  void sample(const float* planes, const char* cells, float* out) const {
    if (has_background_ || !try_sampling<false>(planes, cells, out))
      try_sampling<true>(planes, cells, out);
  }

 private:
  using S = Sampler<float, D, 2, true>;

  // Samples the planes, and returns false if a result may be NaN. The `Careful` version is slower.
  // It adds the fill value, and it ignores NaN and infinity in pixels of weight 0.
  template <bool Careful>
  __attribute__((noinline)) bool try_sampling(const float* planes, const char* cells,
                                              float* out) const {
    const i64 row = p_.image_stride[1] * kCellBytes, slice = p_.image_stride[2] * kCellBytes;
    Floats total{};
    write_planes(p_, runs_.data(), planes, out, [&](const Stencil<S>& run, int l) STN_LAMBDA {
      const auto broadcast = [&](const Floats& x) STN_LAMBDA {
        return splat<Floats>(reinterpret_cast<const float*>(&x)[l]);
      };
      const char* corner = cells + reinterpret_cast<const u32*>(run.offset)[l];
      Floats tap[S::kTaps], weight[D][2];
      STN_UNROLL
      for (int k = 0; k < S::kTaps; ++k)
        tap[k] = load_raw<Floats>(corner + k % 2 * kCellBytes + k / 2 % 2 * row + k / 4 * slice);
      STN_UNROLL
      for (int i = 0; i < 2 * D; ++i) weight[i / 2][i % 2] = broadcast(run.weight[i / 2][i % 2]);
      const Floats background = Careful ? broadcast(run.background) : Floats{};
      const Floats value = interpolate<kValue, Careful>(tap, weight, weight, background);
      total += value;
      return value;
    });
    return !any_nan(total);
  }

  const SampleParams& p_;
  Stencils<S> stencils_;
  Scratch<Stencil<S>> runs_;  // Their offsets count bytes in the transposed planes.
  bool has_background_ = false;
};

// The pixel that each output point of one batch item reads, in nearest mode.
template <int D>
class NearestTable {
 public:
  static constexpr int kRank = D;

  explicit NearestTable(const SampleParams& p) : p_(p), runs_(ceil_div<i64>(output_points(p), L)) {}

  void fill(Coordinates<float, D>& at, i64 n, i64 tiles) {
    Vec<i32>* run = runs_.data();
    const i32 fill_cell = i32(image_pixels(p_)), undefined_cell = fill_cell + 1;
    for (i64 t = 0; t < tiles; ++t) {
      nearest_.find(p_, at, n, t);
      if (nearest_.may_be_undefined) at.move_to(n, t);
      for (int r = 0; r < at.tile.runs; ++r, ++run) {
        Vec<i32> cell = nearest_.found[r] ? nearest_.offset[r] : fill_cell;
        if (nearest_.may_be_undefined)
          cell = is_undefined(p_, at.tile.point[r]) ? undefined_cell : cell;
        *run = cell * i32(kCellBytes);
      }
    }
    if (const i64 count = output_points(p_) % L) run[-1] = moved_back(run[-2], run[-1], count);
  }

  // Samples the transposed planes in `cells`, and writes them to the planes at `out`.
  __attribute__((noinline)) void sample(const float* planes, const char* cells, float* out) const {
    write_planes(p_, runs_.data(), planes, out, [&](const Vec<i32>& run, int l) STN_LAMBDA {
      return load_raw<Floats>(cells + reinterpret_cast<const u32*>(&run)[l]);
    });
  }

 private:
  const SampleParams& p_;
  NearestPixels<float, D> nearest_;
  Scratch<Vec<i32>> runs_;  // byte offsets in the transposed planes
};

template <class Table>
void forward(const SampleParams& p, const float* images, In source, float* output) {
  const Tiling<float, Table::kRank> tiling(p.source, false);
  const int threads = threads_for(sampling_cycles(p));
  const i64 vectors = p.channels / L, parts = parts_per_item(p.batch, threads, vectors);
  const i64 pixels = image_pixels(p);
  parallel_for(p.batch * parts, threads, [&](i64 begin, i64 end) {
    Coordinates<float, Table::kRank> coordinates(p, tiling, source);
    Table table(p);
    // The transposed planes have one vector, called a cell, for each pixel. Nearest mode reads two
    // more cells, for points outside the image and for undefined coordinates.
    const Scratch<Floats> cells(pixels + 2);
    cells.data()[pixels] = splat<Floats>(float(p.fill));
    cells.data()[pixels + 1] = splat<Floats>(float(p.undefined));
    for (i64 task = begin; task < end; ++task) {
      const i64 n = task / parts, part = task % parts;
      if (task == begin || (part == 0 && p.source.batch > 1))
        table.fill(coordinates, n, tiling.tiles());
      const i64 first = first_channel(p, parts, part), last = first_channel(p, parts, part + 1);
      const float* image = images + image_of(p, n) * p.image_batch_stride;
      float* out = output + n * p.out_batch_stride;
      for_each_full_group<L>(last - first, [&](i64 c) {
        const float* planes = image + (first + c) * p.image_channel_stride;
        planes_to_lanes(planes, p.image_channel_stride, pixels, cells.data());
        table.sample(planes, reinterpret_cast<const char*>(cells.data()),
                     out + (first + c) * p.out_channel_stride);
      });
    }
  });
}

bool is_supported(const SampleParams& p) {
  return can_transpose_maps(p) && p.out_point_stride == 1 && (p.taps == 1 || can_pair(p)) &&
         image_pixels(p) >= 4 && output_points(p) >= L;
}

// Returns whether this path is faster than the others. The channels must fill most lanes, and the
// output must read enough of the pixels that are transposed.
bool is_faster(const SampleParams& p) {
  const i64 pixels = image_pixels(p), points = output_points(p);
  if (4 * p.channels < 3 * ceil_div<i64>(p.channels, L) * L) return false;
  if (p.taps == 1) return pixels <= 3 * points;
  // In linear mode, the alternative is image_window.h. That path computes its weights faster, which
  // matters for few channels, and it transposes an image once for all batch items that read it.
  return p.channels >= 24 && pixels <= (p.batch > p.image_batch ? 1 : 4) * points;
}

}  // namespace

bool sample_feature_maps(const SampleParams& p, In image, In source, Out output) {
  if (!is_supported(p) || !is_faster(p)) return false;
  const bool flat = p.source.ndim == 2;
  const auto nearest = flat ? forward<NearestTable<2>> : forward<NearestTable<3>>;
  const auto linear = flat ? forward<LinearTable<2>> : forward<LinearTable<3>>;
  (p.taps == 1 ? nearest : linear)(p, static_cast<const float*>(image), source,
                                   static_cast<float*>(output));
  return true;
}

#else

bool sample_feature_maps(const SampleParams&, In, In, Out) { return false; }

#endif

}  // namespace stn
