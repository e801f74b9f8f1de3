// One pass of local normalized cross-correlation (LNCC) or of its gradient. A pass sums over the
// windows along one axis.
//
// The score needs the window sums of five terms (a, b, a^2, b^2 and ab), where a and b are the two
// images. Computing these sums takes one pass per axis. The gradient first computes the same sums.
// It then derives three factors from each window's sums, and sums those factors with another pass
// per axis. Between passes, the sums are stored as type R, in one whole volume per term.
//
//   kDType       the dtype of the images and the gradient
//   kFromImages  whether this pass computes the five terms from the images, instead of reading the
//                previous pass's sums
//   kFields      the number of sums per pixel: 5 or 3
//   kResult      what this pass writes: kSums, kScore, kFactors or kGradient
#include "cuda/line.h"

namespace stn {

enum Result { kSums, kScore, kFactors, kGradient };

struct Fields {
  R at[5];
};

// The statistics of both images in the window around one pixel. p.eps is added to both variances.
struct Moments {
  R count, mean_a, mean_b, variance_a, variance_b, covariance;

  STN_INLINE Moments(const LnccParams& p, const Line& line, int v, const Fields& sums) {
    I pixels = 1;
    STN_UNROLL
    for (int a = 0; a < 3; ++a) {
      const I at = line.at[a] + (a == kAxis ? v : 0), radius = I(p.radius[a]);
      pixels *= smaller(at, radius) + smaller(I(p.size[a]) - 1 - at, radius) + 1;
    }
    count = R(pixels);
    mean_a = sums.at[0] / count;
    mean_b = sums.at[1] / count;
    variance_a = at_least_zero(sums.at[2] / count - mean_a * mean_a) + R(p.eps);
    variance_b = at_least_zero(sums.at[3] / count - mean_b * mean_b) + R(p.eps);
    covariance = sums.at[4] / count - mean_a * mean_b;
  }

  // Clamps a variance to at least 0, because rounding can make it negative if all pixels in the
  // window are equal. A NaN is returned unchanged.
  static STN_INLINE R at_least_zero(R x) { return x < 0 ? 0 : x; }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_lncc(const __grid_constant__ LnccParams p, const __grid_constant__ LineLayout layout,
             In grad, In a, In b, const R* previous_sums, Out result) {
  const Line line(layout, p.size);
  if (!line.exists) return;
  const i64 volume = p.planes * p.size[2] * p.size[1] * p.size[0];
  const I radius = I(p.radius[kAxis]);
  const I to = smaller<I>(line.first + kVector - 1 + radius, line.size - 1);

  // Sum each window separately. A running sum would spread a NaN, or the rounding error caused by a
  // bright pixel, to all later windows along this axis.
  Fields sums[kMostValues] = {};
  for (I i = larger<I>(line.first - radius, 0); i <= to; ++i) {
    const I element = line.element(i);
    Fields terms = {};
    if (kFromImages) {
      const R x = load_one<R>(a, kDType, element), y = load_one<R>(b, kDType, element);
      terms = {{x, y, x * x, y * y, x * y}};
    } else {
      STN_UNROLL
      for (int f = 0; f < kFields; ++f) terms.at[f] = read(previous_sums + f * volume + element);
    }
    STN_UNROLL
    for (int v = 0; v < kVector; ++v) {
      if (i < line.first + v - radius || i > line.first + v + radius) continue;
      STN_UNROLL
      for (int f = 0; f < kFields; ++f) sums[v].at[f] += terms.at[f];
    }
  }

  R* const fields = reinterpret_cast<R*>(result);
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) {
    if (line.first + v >= line.size) continue;
    const I element = line.element(line.first + v);
    const R* const sum = sums[v].at;
    if (kResult == kSums) {
      STN_UNROLL
      for (int f = 0; f < kFields; ++f) write(fields + f * volume + element, sum[f]);
    } else if (kResult == kGradient) {
      const R x = load_one<R>(a, kDType, element), y = load_one<R>(b, kDType, element);
      store_one(result, kDType, element, sum[0] * y - sum[1] * x + sum[2]);
    } else if (const Moments m(p, line, v, sums[v]); kResult == kScore) {
      const R score = m.covariance * m.covariance / (m.variance_a * m.variance_b);
      store_one(result, kDType, element, score > 1 ? 1 : score);
    } else {
      const R scaled_grad = 2 * load_one<R>(grad, kDType, element) / m.count;
      const R b_factor = scaled_grad * m.covariance / (m.variance_a * m.variance_b);
      const R a_factor = b_factor * m.covariance / m.variance_a;
      write(fields + element, b_factor);
      write(fields + volume + element, a_factor);
      write(fields + 2 * volume + element, a_factor * m.mean_a - b_factor * m.mean_b);
    }
  }
}

}  // namespace stn
