#include "cpu/affine_gradient.h"

#include <atomic>

#include "cpu/gather.h"
#include "cpu/stencil.h"

namespace stn {
namespace {

using V = Floats;
constexpr int L = kLanes<float>;
// The limit on the output's width times the number of channels. The output is processed row by row,
// and the pixels that a longer row reads would leave the cache before the next row needs them.
constexpr i64 kMaxRowValues = 2400;
// The number of floats that fit in the L2 cache beside the data in use.
constexpr i64 kCacheFloats = 100000;
// A band is a group of whole output rows, with about this many points.
constexpr i64 kBandPoints = 512;
// The number of bands whose gradients are summed in float32. Their totals are summed in float64.
constexpr i64 kBandsPerSum = 8;

i64 rows_per_band(const SourceParams& p) {
  return clamp(kBandPoints / p.size[0], i64(1), p.size[1]);
}

// Computes the gradient of a few bands at a time. Each thread has its own instance.
template <int Channels>
class AffineGradient {
 public:
  AffineGradient(const SampleParams& p, In grad, In images, In theta)
      : p_(p),
        grads_(static_cast<const float*>(grad)),
        images_(static_cast<const float*>(images)),
        theta_(theta),
        rows_(rows_per_band(p.source)) {
    const i64 width = p.source.size[0];
    float *x = reinterpret_cast<float*>(x_), *y = reinterpret_cast<float*>(y_);
    for (i64 row = 0; row < rows_; ++row) {
      for (i64 i = 0; i < width; i += L) {
        store(x + row * width + i, lane_numbers<V>() + (i - output_center<float>(p.source, 0)));
        store(y + row * width + i, splat<V>(float(row)));
      }
    }
    store(x + rows_ * width, V{});
    store(y + rows_ * width, V{});
  }

  // Adds the gradient of up to kBandsPerSum bands of batch item n to `sum`, starting at band
  // `first`. Returns whether the matrix and the sum are finite.
  bool add(i64 n, i64 first, MatrixGradient<2>& sum) {
    const Matrix<float, 2> matrix = load_matrix<float, 2>(p_.source, theta_, n);
    const i64 end = smaller((first + kBandsPerSum) * rows_, p_.source.size[1]);
    V total[2][3] = {};
    for (i64 row = first * rows_; row < end; row += rows_) {
      const i64 points = smaller(rows_, end - row) * p_.source.size[0];
      V band[2][3] = {};
      for (i64 point = 0; point < points; point += kRuns * L) {
        const Segment segment = locate(matrix, row, point, smaller(points - point, kRuns * L));
        differentiate(n, segment, prefetcher(matrix, n, segment), band);
      }
      for (int a = 0; a < 2; ++a) {
        total[a][0] += band[a][0];
        total[a][1] += band[a][1] + top_of(row) * band[a][2];
        total[a][2] += band[a][2];
      }
    }
    double all = 0;
    STN_UNROLL
    for (int k = 0; k < 6; ++k) {
      sum.sum[k / 3][k % 3] += sum_lanes(total[k / 3][k % 3]);
      all += sum.sum[k / 3][k % 3] + matrix.entry[k / 3][k % 3];
    }
    return all - all == 0;
  }

 private:
  static constexpr i64 kRuns = 64;

  // Up to kRuns consecutive runs (vectors of points) of a band. `inner` and `edge` have one bit for
  // each run. Looping over their set bits is faster than a branch for each run, which the processor
  // would often mispredict.
  struct Segment {
    i64 first;       // the flat index of the first point in the output
    i64 points;      // the number of points
    const V *x, *y;  // their positions in the band
    u64 inner;       // the full runs inside the image, if the output's gradient is contiguous
    u64 edge;        // the other runs that may read a pixel of the image
  };

  // Each point reads a square of 2x2 pixels. Near the image's edge, the square is moved inside.
  struct Run {
    Vec<i32> offset;  // of the square's first pixel
    V distance[2];    // from that pixel to the point
  };

  // The pixels to prefetch while a segment is processed. Its i-th run prefetches the address
  // `first + i * step`. If `step` is 0, a run instead prefetches `first` plus its own offset.
  struct Prefetcher {
    const float* first;
    i64 step;
  };

  const float* image(i64 n) const { return images_ + image_of(p_, n) * p_.image_batch_stride; }

  float top_of(i64 row) const { return float(row) - output_center<float>(p_.source, 1); }

  // Prefetches the whole next image in memory order, if it fits in the cache and most of it will be
  // read. Otherwise, prefetches the pixels that the output reads ten rows further down.
  Prefetcher prefetcher(const Matrix<float, 2>& matrix, i64 n, const Segment& segment) const {
    const i64 pixels = image_pixels(p_);
    const float per_point = float(pixels) / float(p_.source.size[0] * p_.source.size[1]);
    if (n + 1 < p_.batch && pixels * Channels <= kCacheFloats && per_point <= 12) {
      const int runs = larger(__builtin_popcountll(segment.inner | segment.edge), 1);
      return {image(n + 1) + i64(per_point * float(segment.first)),
              1 + i64(per_point * float(segment.points) / float(runs))};
    }
    const auto shift = [&](int a) { return i64(clamp(10 * matrix.entry[a][1], -64.f, 64.f)); };
    return {image(n) + shift(0) + shift(1) * p_.image_stride[1], 0};
  }

  // Fills `run_` for the points [first, first + points) of the band that begins at output row
  // `row`.
  __attribute__((noinline)) Segment locate(const Matrix<float, 2> matrix, i64 row, i64 first,
                                           i64 points) {
    const float last[2] = {float(p_.image_size[0] - 2), float(p_.image_size[1] - 2)};
    const V down = splat<V>(float(p_.image_stride[1])), top = splat<V>(top_of(row));
    const V *x = x_ + first / L, *y = y_ + first / L;
    u64 inside = 0, touching = 0;
    for (i64 r = ceil_div<i64>(points, L) - 1; r >= 0; --r) {
      V point[2], corner[2];
      Vec<u32> bits[2];
      matrix.affine({x[r], y[r] + top}, point);
      STN_UNROLL
      for (int a = 0; a < 2; ++a) {
        corner[a] = round_down(clamp(point[a], 0.f, last[a]));
        bits[a] = Vec<u32>(run_[r].distance[a] = point[a] - corner[a]);
      }
      run_[r].offset = to_index(mul_add(corner[1], down, corner[0]));
      // A point is inside the image if both distances lie in [0, 1), and it reads no pixel if
      // either has a magnitude of 2 or more. Both tests use the floats' bits: as unsigned integers,
      // the floats in [0, 1) are the smallest, and bit 30 is set from a magnitude of 2 upward.
      inside = 2 * inside + all_lanes(larger(bits[0], bits[1]) < bit_cast<u32>(1.f));
      touching = 2 * touching + !all_lanes(Vec<i32>((bits[0] | bits[1]) << 1) < 0);
    }
    // The loop over the inner runs loads whole vectors of the output's gradient.
    if (points % L != 0) inside &= ~(u64(1) << points / L);
    if (p_.out_point_stride != 1) inside = 0;
    return {row * p_.source.size[0] + first, points, x, y, inside, touching & ~inside};
  }

  // Adds the gradient of a segment of batch item n to `sum`.
  __attribute__((noinline)) void differentiate(i64 n, const Segment segment, Prefetcher upcoming,
                                               V (&sum)[2][3]) const {
    const i64 down = p_.image_stride[1], stride = p_.image_channel_stride;
    const i64 step = p_.out_point_stride, out_stride = p_.out_channel_stride;
    const float* planes = image(n);
    const float* grads = grads_ + n * p_.out_batch_stride + segment.first * step;
    V total[2][3] = {}, dot[4];

    // The interpolation's derivative is linear in the pixel values. So it is computed only once,
    // from each pixel's dot product with the output's gradient over the channels.
    const auto find_dots = [&](i64 r, auto is_inner) STN_LAMBDA {
      const float *pixels = upcoming.first, *rows[2 * Channels];
      if (upcoming.step == 0) pixels += run_[r].offset[L / 2];
      upcoming.first += upcoming.step;
      V g[Channels], value[4 * Channels];
      for_each_constant<Channels>([&](auto c) STN_LAMBDA {
        const float* from = grads + c * out_stride + r * L * (is_inner ? 1 : step);
        __builtin_prefetch(from + kBandPoints * (is_inner ? 1 : step));
        __builtin_prefetch(pixels + c * stride, 0, 2);
        g[c] =
            is_inner ? load<float>(from) : load_strided<float>(from, step, segment.points - r * L);
        rows[2 * c] = planes + c * stride, rows[2 * c + 1] = planes + c * stride + down;
      });
      gather_pairs<float>(rows, run_[r].offset, value);
      STN_UNROLL
      for (int k = 0; k < 4 * Channels; ++k)
        dot[k % 4] = k < 4 ? value[k] * g[0] : mul_add(value[k], g[k / 4], dot[k % 4]);
    };
    const auto add_slopes = [&](i64 r, V along_x, V along_y) STN_LAMBDA {
      add_row_gradient<2>(along_x, {segment.x[r], segment.y[r]}, total[0]);
      add_row_gradient<2>(along_y, {segment.x[r], segment.y[r]}, total[1]);
    };
    // Finishes each run only when the next one is about to be loaded, so that the processor can do
    // the arithmetic of one run while it waits for the pixels of the next.
    const auto for_each_run = [&](u64 runs, auto is_inner, auto finish) STN_LAMBDA {
      if (runs == 0) return;
      i64 r = __builtin_ctzll(runs);
      find_dots(r, is_inner);
      while (runs &= runs - 1) {
        finish(r);
        find_dots(r = __builtin_ctzll(runs), is_inner);
      }
      finish(r);
    };

    for_each_run(segment.inner, std::true_type{}, [&](i64 r) STN_LAMBDA {
      const V upper = dot[1] - dot[0], left = dot[2] - dot[0], twist = dot[3] - dot[2] - upper;
      add_slopes(r, mul_add(twist, run_[r].distance[1], upper),
                 mul_add(twist, run_[r].distance[0], left));
    });
    for_each_run(segment.edge, std::false_type{}, [&](i64 r) STN_LAMBDA {
      V weight[2][2], slope[2][2];
      STN_UNROLL
      for (int a = 0; a < 2; ++a) {
        // A pixel's weight rises over the unit interval before it, and falls over the one after it.
        // A true comparison has the value -1.
        const V t = run_[r].distance[a], interval = round_down(t);
        slope[a][0] = convert<float>((interval == 0.f) - (interval == -1.f));
        slope[a][1] = convert<float>((interval == 1.f) - (interval == 0.f));
        weight[a][0] = slope[a][0] * (t + slope[a][0]);
        weight[a][1] = slope[a][1] * (t + (slope[a][1] - 1.f));
      }
      add_slopes(r, interpolate<0, false>(dot, weight, slope, V{}),
                 interpolate<1, false>(dot, weight, slope, V{}));
    });
    STN_UNROLL
    for (int k = 0; k < 6; ++k) sum[k / 3][k % 3] += total[k / 3][k % 3];
  }

  const SampleParams& p_;
  const float *grads_, *images_;
  In theta_;
  i64 rows_;
  // The positions of a band's points, measured from the output's center and the band's first row.
  V x_[kMaxRowValues / L + 1], y_[kMaxRowValues / L + 1];
  Run run_[kRuns];
};

template <int Channels>
bool backward(const SampleParams& p, In grad, In image, In theta, Out theta_grad) {
  const i64 sums = ceil_div(p.source.size[1], kBandsPerSum * rows_per_band(p.source));
  std::atomic<bool> finite{true};
  reduce_to_matrices<2>(p.source, sums, threads_for(sampling_cycles(p)), theta_grad, [&] {
    return [&, worker = AffineGradient<Channels>(p, grad, image, theta)](
               i64 n, i64 i, MatrixGradient<2>& sum) mutable {
      if (!worker.add(n, i * kBandsPerSum, sum)) finite = false;
    };
  });
  return finite;
}

bool applies(const SampleParams& p) {
  const SourceParams& source = p.source;
  const bool plain = source.kind == kAffine && source.ndim == 2 && source.batch == p.batch &&
                     p.dtype == kFloat32 && !source.use_double && can_pair(p);
  const bool zero_padding = p.padding[0] == kConstant && p.padding[1] == kConstant && p.fill == 0;
  // Offsets are computed in float32, which holds every integer below 2^24.
  const bool exact = (p.image_size[1] - 1) * p.image_stride[1] + p.image_size[0] < 1 << 24;
  return plain && zero_padding && exact && p.channels <= 4 &&
         source.size[0] * p.channels <= kMaxRowValues;
}

}  // namespace

bool affine_gradient(const SampleParams& p, In grad, In image, In theta, Out theta_grad) {
  constexpr decltype(&backward<1>) kernels[] = {backward<1>, backward<2>, backward<3>, backward<4>};
  return applies(p) && kernels[p.channels - 1](p, grad, image, theta, theta_grad);
}

}  // namespace stn
