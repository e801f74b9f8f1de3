// Local normalized cross-correlation (LNCC). One pass of a box filter sums a, b and their products
// over each window.
//
// The derivative of a window's score with respect to a pixel a[j] in that window is
// `b_factor * (b[j] - mean_b) - a_factor * (a[j] - mean_a)`, where both factors depend only on the
// window. Each window thus has three coefficients: b_factor, a_factor and a constant term. To
// compute the gradient, a second box filter sums each coefficient over the windows that contain the
// pixel.
#include "cpu/huge_pages.h"
#include "cpu/kernels.h"
#include "cpu/separable.h"
#include "cpu/threads.h"

namespace stn {
namespace {

// The preferred size of the coefficients of one slab. The allocator reuses a block of this size.
constexpr i64 kSlabBytes = 20 << 20;

template <class R>
struct Moments {
  Vec<R> inverse_count;  // 1 / the number of pixels in the window
  Vec<R> mean_a, mean_b, variance_a, variance_b, covariance;
};

i64 pixels_in_window(const LnccParams& p, int axis, i64 i) {
  return smaller(i + p.radius[axis], p.size[axis] - 1) - larger<i64>(i - p.radius[axis], 0) + 1;
}

// Computes the means, variances and covariance in the window around each pixel of the slices
// [z_begin, z_end). Calls use(index, count, moments) for each vector of `count` pixels. The
// variances include eps.
template <class R, class T, class F>
void for_each_window(const LnccParams& p, const T* a, const T* b, i64 z_begin, i64 z_end, F use) {
  using V = Vec<R>;
  const i64 width = p.size[0], pixels = width * p.size[1] * p.size[2];
  const Scratch<R> inverse_widths(width + kLanes<R>);
  for (i64 x = 0; x < width + kLanes<R>; ++x) {
    inverse_widths.data()[x] = R(1) / pixels_in_window(p, 0, smaller(x, width - 1));
  }
  const auto supply = [&](const Rows<R> rows) {
    const i64 start = rows.plane * pixels + rows.start;
    const T *row_a = a + start, *row_b = b + start;
    for_each_vector<kLanes<R>>(width, [&](i64 x, i64 count) STN_LAMBDA {
      const V u = load<R>(row_a + x, count), v = load<R>(row_b + x, count);
      rows.set(0, x, u);
      rows.set(1, x, v);
      rows.set(2, x, u * u);
      rows.set(3, x, v * v);
      rows.set(4, x, u * v);
    });
  };
  const auto receive = [&](const Rows<R> rows) {
    const i64 start = rows.plane * pixels + rows.start;
    const R across = R(1) / (pixels_in_window(p, 1, rows.y) * pixels_in_window(p, 2, rows.z));
    const R eps = R(p.eps), *along = inverse_widths.data();
    // Copy `use` to a local variable. Stores to the output cannot alias the copy, so the compiler
    // can keep it in registers.
    const F use_here = use;
    for_each_vector<kLanes<R>>(width, [&](i64 x, i64 count) STN_LAMBDA {
      Moments<R> m;
      m.inverse_count = load_raw<V>(along + x) * across;
      m.mean_a = rows.get(0, x) * m.inverse_count;
      m.mean_b = rows.get(1, x) * m.inverse_count;
      m.variance_a =
          larger(V{}, mul_add(rows.get(2, x), m.inverse_count, -m.mean_a * m.mean_a)) + eps;
      m.variance_b =
          larger(V{}, mul_add(rows.get(3, x), m.inverse_count, -m.mean_b * m.mean_b)) + eps;
      m.covariance = mul_add(rows.get(4, x), m.inverse_count, -m.mean_a * m.mean_b);
      use_here(start + x, count, m);
    });
  };
  Separable<R>::box(p.size, p.radius).only_slices(z_begin, z_end).run(p.planes, 5, supply, receive);
}

template <class R, class T>
void forward(const LnccParams& p, const T* a, const T* b, T* correlation) {
  for_each_window<R>(p, a, b, 0, p.size[2], [=](i64 i, i64 count, const Moments<R>& m) STN_LAMBDA {
    const Vec<R> score = m.covariance * m.covariance / (m.variance_a * m.variance_b);
    store(correlation + i, smaller(splat<Vec<R>>(R(1)), score), count);
  });
}

// Computes the gradient of the slices [z_begin, z_end). `terms` has room for three arrays of
// `total` coefficients, which cover these slices and one radius on either side.
template <class R, class T>
void backward_slab(const LnccParams& p, const T* grad, const T* a, const T* b, T* a_grad,
                   i64 z_begin, i64 z_end, R* terms, i64 total) {
  using V = Vec<R>;
  const i64 width = p.size[0], pixels = width * p.size[1] * p.size[2];
  const i64 low = larger<i64>(z_begin - p.radius[2], 0), skipped = low * width * p.size[1];
  for_each_window<R>(
      p, a, b, low, z_end + p.radius[2], [=](i64 i, i64 count, const Moments<R>& m) STN_LAMBDA {
        const V ratio = m.covariance / (m.variance_a * m.variance_b);
        const V b_factor = R(2) * load<R>(grad + i, count) * m.inverse_count * ratio;
        const V a_factor = b_factor * ratio * m.variance_b;
        R* const to = terms + (i - skipped);
        store(to, b_factor, count);
        store(to + total, a_factor, count);
        store(to + 2 * total, mul_add(a_factor, m.mean_a, -b_factor * m.mean_b), count);
      });
  const auto supply = [&](const Rows<R> rows) {
    for (int c = 0; c < 3; ++c) {
      const R* from = terms + c * total + (rows.plane * pixels + rows.start - skipped);
      convert_all<R>(rows.data + c * rows.pitch, from, width);
    }
  };
  const auto receive = [&](const Rows<R> rows) {
    const i64 start = rows.plane * pixels + rows.start;
    const T *row_a = a + start, *row_b = b + start;
    T* const out = a_grad + start;
    for_each_vector<kLanes<R>>(width, [&](i64 x, i64 count) STN_LAMBDA {
      const V sum = mul_add(rows.get(0, x), load<R>(row_b + x, count), rows.get(2, x));
      store(out + x, mul_add(-rows.get(1, x), load<R>(row_a + x, count), sum), count);
    });
  };
  Separable<R>::box(p.size, p.radius).only_slices(z_begin, z_end).run(p.planes, 3, supply, receive);
}

template <class R, class T>
void backward(const LnccParams& p, const T* grad, const T* a, const T* b, T* a_grad) {
  const i64 slice = p.size[0] * p.size[1], depth = p.size[2], radius = p.radius[2];
  // A large volume is processed in slabs that share one buffer, because the page faults of a
  // full-size buffer take as long as the filters. Each slab is many radii thick.
  const i64 thickness = larger(kSlabBytes / (3 * slice * i64(sizeof(R))), 16 * radius + 1);
  const i64 slabs = ceil_div(depth, thickness);
  LnccParams part = p;
  if (slabs > 1) part.planes = 1;
  const i64 total = part.planes * smaller(ceil_div(depth, slabs) + 2 * radius, depth) * slice;
  const Scratch<R> terms(3 * total);
  prefer_huge_pages(terms.data(), 3 * total * sizeof(R));
  for (i64 plane = 0; plane < p.planes; plane += part.planes) {
    const i64 start = plane * depth * slice;
    for (i64 slab = 0; slab < slabs; ++slab) {
      backward_slab(part, grad + start, a + start, b + start, a_grad + start,
                    part_start(depth, slabs, slab), part_start(depth, slabs, slab + 1),
                    terms.data(), total);
    }
  }
}

// Calls body(R{}, T{}), where R is the type of the sums and T is the tensors' element type.
template <class F>
void with_types(const LnccParams& p, F body) {
  if (p.dtype == kFloat64) return body(double{}, double{});
  p.use_double ? body(double{}, float{}) : body(float{}, float{});
}

}  // namespace

void lncc(const LnccParams& p, In a, In b, Out correlation) {
  with_types(p, [&](auto real, auto element) {
    using T = decltype(element);
    forward<decltype(real)>(p, static_cast<const T*>(a), static_cast<const T*>(b),
                            static_cast<T*>(correlation));
  });
}

void lncc_grad(const LnccParams& p, In grad, In a, In b, Out a_grad) {
  with_types(p, [&](auto real, auto element) {
    using T = decltype(element);
    backward<decltype(real)>(p, static_cast<const T*>(grad), static_cast<const T*>(a),
                             static_cast<const T*>(b), static_cast<T*>(a_grad));
  });
}

}  // namespace stn
