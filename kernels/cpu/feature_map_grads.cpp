#include "cpu/feature_map_grads.h"

#include <atomic>

#include "cpu/feature_maps.h"
#include "cpu/tile_gradient.h"
#include "cpu/transpose.h"

namespace stn {

#if defined(STN_AVX512) || defined(STN_AVX2) || defined(STN_NEON)

namespace {

constexpr int L = kLanes<float>;

// Transposes the output's gradient in channels [c, c + L) of batch item n.
void grad_to_lanes(const SampleParams& p, In grad, i64 n, i64 c, Floats* to) {
  const i64 stride = p.out_channel_stride, step = p.out_point_stride, points = output_points(p);
  const float* from = static_cast<const float*>(grad) + n * p.out_batch_stride + c * stride;
  if (step == 1) return planes_to_lanes(from, stride, points, to);
  for (i64 i = 0; i < points; ++i) to[i] = load_strided<float>(from + i * step, stride, L);
}

// The inverse of planes_to_lanes. It returns whether all cells are finite.
bool lanes_to_planes(Floats* cells, i64 pixels, float* planes) {
  Floats total{};
  for_each_full_group<L>(pixels, [&](i64 i) STN_LAMBDA {
    Floats value[L], sum{};
    STN_UNROLL
    for (int l = 0; l < L; ++l) sum += value[l] = cells[i + l];
    total += sum;
    transpose(value);
    STN_UNROLL
    for (int l = 0; l < L; ++l) store_raw(planes + l * pixels + i, value[l]);
  });
  return !any_nan(total - total);
}

// Prefetches L planes in memory order, spread over the iterations of a loop. Hardware prefetchers
// can't follow several short planes at once.
class PlaneStream {
 public:
  PlaneStream(const float* planes, i64 stride, i64 iterations)
      : next_(planes), step_(smaller<i64>(ceil_div(L * stride, larger<i64>(iterations, 1)), 16)) {}

  STN_INLINE void advance() { __builtin_prefetch(next_ += step_, 0, 2); }

 private:
  const float* next_;
  i64 step_;
};

// Returns the distance, in pixels, of a point's tap from its first tap.
STN_INLINE i64 tap_distance(PlaneStrides strides, int tap) {
  return strides.of_row(tap / 2) + tap % 2;
}

// Computes the gradient of L channels of one image at a time. Each thread has its own instance.
template <class S>
class MapScatter {
 public:
  MapScatter(const SampleParams& p, In grad, In source)
      : p_(p),
        grad_(grad),
        tiling_(p.source, false),
        coordinates_(p, tiling_, source),
        cells_(image_pixels(p)),
        grads_(tiling_.points()),
        table_(tiling_.points()) {}

  // Writes the gradient of channels [c, c + L) of image i to `planes`. Returns whether it is
  // finite.
  bool compute(const ItemsByImage& items, i64 i, i64 c, float* planes) {
    const i64 pixels = image_pixels(p_);
    memset(cells_.data(), 0, pixels * sizeof(Floats));
    for (i64 position = items.start(i); position < items.start(i + 1); ++position) {
      const i64 n = items.item_at(position);
      if (n != located_) locate(located_ = n);
      grad_to_lanes(p_, grad_, n, c, grads_.data());
      const float* grad = static_cast<const float*>(grad_) + n * p_.out_batch_stride;
      scatter(PlaneStream(grad + (c + L) * p_.out_channel_stride, p_.out_channel_stride, count_),
              PlaneStream(planes, pixels, count_));
    }
    return lanes_to_planes(cells_.data(), pixels, planes);
  }

 private:
  struct Entry {
    u32 point, corner;  // byte offsets in `grads_` and `cells_`
    float weight[S::kTaps];
  };

  // Lists the points of batch item n that read the image. Neighboring points add to the same
  // cells and would wait for each other, so the list holds lane 0 of every run, then lane 1, and
  // so on.
  void locate(i64 n) {
    const Tile<float, S::D>& tile = coordinates_.tile;
    Entry* entry = table_.data();
    for (i64 t = 0; t < tiling_.tiles(); ++t) {
      coordinates_.move_to(n, t);
      stencils_.template find<false>(p_, tile);
      for (int lane = 0; lane < L; ++lane) {
        for (int r = 0; r < tile.runs && lane < tile.count[r]; ++r) {
          const Stencil<S>& run = stencils_.run[r];
          entry->point = u32((tile.first[r] + lane) * sizeof(Floats));
          entry->corner = u32(run.offset[0][0][lane] * sizeof(Floats));
          float sum = 0;
          STN_UNROLL
          for (int k = 0; k < S::kTaps; ++k) {
            float weight = 1;
            STN_UNROLL
            for (int a = 0; a < S::D; ++a) weight *= run.weight[a][S::along(k, a)][lane];
            sum += entry->weight[k] = weight;
          }
          entry += sum != 0;
        }
      }
    }
    count_ = entry - table_.data();
  }

  __attribute__((noinline)) void scatter(PlaneStream next_grads, PlaneStream result) const {
    const PlaneStrides strides(p_);
    char *cells = reinterpret_cast<char*>(cells_.data()),
         *grads = reinterpret_cast<char*>(grads_.data());
    for (const Entry *entry = table_.data(), *end = entry + count_; entry < end; ++entry) {
      next_grads.advance(), result.advance();
      const Floats g = load_raw<Floats>(grads + entry->point);
      Floats* corner = reinterpret_cast<Floats*>(cells + entry->corner);
      STN_UNROLL
      for (int k = 0; k < S::kTaps; ++k) {
        Floats& cell = corner[tap_distance(strides, k)];
        cell = mul_add(splat<Floats>(entry->weight[k]), g, cell);
      }
    }
  }

  const SampleParams& p_;
  In grad_;
  Tiling<float, S::D> tiling_;
  Coordinates<float, S::D> coordinates_;
  Stencils<S> stencils_;
  Scratch<Floats> cells_, grads_;  // the transposed gradients of the image and of the output
  Scratch<Entry> table_;
  i64 located_ = -1, count_ = 0;  // the batch item that the table describes, and its length
};

template <class S>
bool image_backward(const SampleParams& p, In grad, In source, float* image_grad) {
  const int threads = threads_for(sampling_cycles(p));
  const i64 parts = parts_per_item(p.image_batch, threads, p.channels / L);
  const ItemsByImage items(p);
  std::atomic<bool> finite{true};
  parallel_for(p.image_batch * parts, threads, [&](i64 begin, i64 end) {
    MapScatter<S> worker(p, grad, source);
    for (i64 task = begin; task < end; ++task) {
      const i64 i = task / parts, part = task % parts;
      const i64 first = first_channel(p, parts, part), last = first_channel(p, parts, part + 1);
      for_each_full_group<L>(last - first, [&](i64 c) {
        float* planes = image_grad + (i * p.channels + first + c) * image_pixels(p);
        if (!worker.compute(items, i, first + c, planes)) finite = false;
      });
    }
  });
  return finite;
}

// Computes the gradient of the coordinates of one batch item at a time. Each thread has its own
// instance.
//
// The interpolation's derivative is linear in the pixel values. So for each tap of each point, the
// products of the pixel and the output's gradient are first summed over the channels. The
// derivative is then computed once, from these dot products.
template <class S>
class MapDerivative {
 public:
  MapDerivative(const SampleParams& p, const Tiling<float, S::D>& tiling, In grad, In image,
                In source)
      : p_(p),
        tiling_(tiling),
        grad_(grad),
        images_(static_cast<const float*>(image)),
        tile_(p, tiling, grad, image, source),
        cells_(image_pixels(p)),
        grads_(tiling.points()),
        corners_(ceil_div<i64>(tiling.points(), L)),
        dots_(ceil_div<i64>(tiling.points(), L) * L * kSquares) {}

  // Sums the gradient over channels [first, end) of batch item n, and calls use(TileGradient) for
  // each tile. Returns whether the gradient is finite.
  template <class F>
  bool compute(i64 n, i64 first, i64 end, F use) {
    const Tile<float, D>& tile = tile_.coordinates.tile;
    Vec<i32>* corner = corners_.data();
    for (i64 t = 0; t < tiling_.tiles(); ++t) {
      find(n, t);
      for (int r = 0; r < tile.runs; ++r)
        *corner++ = tile_.stencils.run[r].offset[0][0] * i32(sizeof(Floats));
    }
    memset(dots_.data(), 0, (corner - corners_.data()) * L * kSquares * sizeof(Floats));
    for (i64 c = first; c < end; c += L) add_channels(n, c, smaller<i64>(end - c, L));

    Floats total{};
    for (i64 t = 0; t < tiling_.tiles(); ++t) {
      if (tiling_.tiles() > 1) find(n, t);
      for (int r = 0; r < tile.runs; ++r) {
        Floats dot[S::kTaps];
        collect(tile.first[r], dot);
        const Slopes<S>& slopes = tile_.stencils.slopes[r];
        for_each_constant<D>([&](auto a) STN_LAMBDA {
          total += tile_.grad[r][a] = interpolate<a, false>(dot, tile_.stencils.run[r].weight,
                                                            slopes.tap, slopes.background[a]);
        });
      }
      use(tile_);
    }
    return !any_nan(total - total);
  }

 private:
  static constexpr int D = S::D, kSquares = S::kTaps / 4;

  void find(i64 n, i64 t) {
    tile_.coordinates.move_to(n, t);
    tile_.stencils.template find<true>(p_, tile_.coordinates.tile);
  }

  // Adds channels [first, first + count) to the dot products.
  __attribute__((noinline)) void add_channels(i64 n, i64 first, i64 count) {
    // A partial vector also loads channels before `first`. Their gradient is replaced with zero.
    const i64 c = first + count - L, points = tiling_.points(), stride = p_.image_channel_stride;
    const float* planes = images_ + image_of(p_, n) * p_.image_batch_stride + c * stride;
    const float* grad = static_cast<const float*>(grad_) + n * p_.out_batch_stride;
    Floats *grads = grads_.data(), *dots = dots_.data();
    planes_to_lanes(planes, stride, image_pixels(p_), cells_.data());
    grad_to_lanes(p_, grad_, n, c, grads);
    for (i64 i = 0; count < L && i < points; ++i)
      grads[i] = lane_numbers<Floats>() < float(L - count) ? Floats{} : grads[i];

    const PlaneStrides strides(p_);
    const char* cells = reinterpret_cast<const char*>(cells_.data());
    const u32* corners = reinterpret_cast<const u32*>(corners_.data());
    PlaneStream next_planes(planes + L * stride, stride, points);
    PlaneStream next_grads(grad + (c + L) * p_.out_channel_stride, p_.out_channel_stride, points);
    for (i64 i = 0; i < points; ++i) {
      next_grads.advance(), next_planes.advance();
      const Floats* corner = reinterpret_cast<const Floats*>(cells + corners[i]);
      const Floats g = grads[i];
      STN_UNROLL
      for (int z = 0; z < kSquares; ++z) {
        Floats product[4];
        STN_UNROLL
        for (int k = 0; k < 4; ++k) product[k] = corner[tap_distance(strides, 4 * z + k)] * g;
        *dots++ += sum_quads(product);
      }
    }
  }

  // Sets lane l of dot[k] to the dot product of tap k of the point `first + l`.
  STN_INLINE void collect(i64 first, Floats (&dot)[S::kTaps]) const {
    const float* dots = reinterpret_cast<const float*>(dots_.data() + first * kSquares);
    for (Floats& each : dot) each = Floats{};
    for (int i = 0; i < kSquares * kQuads; ++i) {
      Floats four[4];
      load_transposed([&](int l) STN_LAMBDA { return dots + l * kSquares * L + 4 * i; }, four);
      for (int k = 0; k < 4; ++k) dot[i / kQuads * 4 + k] += four[k];
    }
  }

  const SampleParams& p_;
  const Tiling<float, D>& tiling_;
  In grad_;
  const float* images_;
  TileGradient<S> tile_;
  Scratch<Floats> cells_, grads_;  // the transposed image, and the output's transposed gradient
  // For each point, the byte offset in `cells_` of its first tap.
  Scratch<Vec<i32>> corners_;
  // One vector for each point and each square of 2x2 taps. Each of its quads holds partial sums of
  // the square's four dot products.
  Scratch<Floats> dots_;
};

template <class S>
bool source_backward(const SampleParams& p, In grad, In image, In source, Out source_grad) {
  constexpr int D = S::D;
  const Tiling<float, D> tiling(p.source, false);
  const int threads = threads_for(sampling_cycles(p));
  std::atomic<bool> finite{true};
  if (p.source.kind >= kAffine) {
    const i64 parts = parts_per_item(p.batch, threads, p.channels / L);
    reduce_to_matrices<D>(p.source, parts, threads, source_grad, [&] {
      return [&, worker = MapDerivative<S>(p, tiling, grad, image, source)](
                 i64 n, i64 part, MatrixGradient<D>& sum) mutable {
        const i64 first = first_channel(p, parts, part), last = first_channel(p, parts, part + 1);
        if (!worker.compute(n, first, last, [&](auto& tile) { tile.add_to(sum); })) finite = false;
      };
    });
    return finite;
  }
  parallel_for(p.batch, threads, [&](i64 begin, i64 end) {
    MapDerivative<S> worker(p, tiling, grad, image, source);
    for (i64 n = begin; n < end; ++n) {
      if (!worker.compute(n, 0, p.channels, [&](auto& tile) { tile.store(source_grad, n); }))
        finite = false;
    }
  });
  return finite;
}

// Returns whether this path can handle the call. `tasks` is the number of parts that it could
// compute in parallel. If that leaves most threads idle, the general sampler is faster.
bool applies(const SampleParams& p, i64 tasks) {
  return can_transpose_maps(p) && can_pair(p) && image_pixels(p) >= L && output_points(p) >= 4 &&
         2 * tasks >= threads_for(sampling_cycles(p));
}

using Trilinear = Sampler<float, 3, 2, true>;

}  // namespace

bool feature_map_image_grad(const SampleParams& p, In grad, In source, Out image_grad) {
  if (!applies(p, p.image_batch * (p.channels / L))) return false;
  // Transposing a plane pays only if the output reads enough of its pixels.
  if (image_pixels(p) * p.image_batch > 8 * output_points(p) * p.batch) return false;
  const auto kernel = p.source.ndim == 2 ? image_backward<Bilinear> : image_backward<Trilinear>;
  return kernel(p, grad, source, static_cast<float*>(image_grad));
}

bool feature_map_source_grad(const SampleParams& p, In grad, In image, In source, Out source_grad) {
  const i64 tasks = p.source.kind >= kAffine ? p.batch * (p.channels / L) : p.batch;
  if (!applies(p, tasks) || p.source.batch != p.batch || p.fill != 0) return false;
  if (p.channels < kManyChannels || image_pixels(p) > 4 * output_points(p)) return false;
  const auto kernel = p.source.ndim == 2 ? source_backward<Bilinear> : source_backward<Trilinear>;
  return kernel(p, grad, image, source, source_grad);
}

#else

bool feature_map_image_grad(const SampleParams&, In, In, Out) { return false; }
bool feature_map_source_grad(const SampleParams&, In, In, In, Out) { return false; }

#endif

}  // namespace stn
