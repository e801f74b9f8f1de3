// Selects one of the pooling kernels that pool.h describes.
#include "cpu/pool.h"

namespace stn {
namespace {

bool halves(const Window& w) {
  const bool regular = w.kernel == 2 && w.stride == 2 && w.padding == 0 && w.dilation == 1;
  return regular ? w.out == w.in / 2 : w.kernel == 0 && w.in == 2 * w.out;
}

bool is_absent(const Window& w) {
  return w.in == 1 && w.out == 1 && w.padding == 0 && w.kernel <= 1;
}

bool use_halve(const PoolParams& p) {
  return halves(p.axis[0]) && (halves(p.axis[1]) || is_absent(p.axis[1])) && is_absent(p.axis[2]) &&
         p.dtype <= kBFloat16 && !has_huge_planes(p);
}

bool use_rows(const PoolParams& p) {
  const bool few_channels = p.channels == 1 || p.channels < kLanes<float>;
  return few_channels && p.dtype != kInt64 && !has_huge_planes(p);
}

bool is_global(const PoolParams& p) { return out_plane(p) == 1 && p.axis[0].kernel == 0; }

bool has_long_windows(const PoolParams& p) {
  const Window& w = p.axis[0];
  const bool long_1d =
      w.kernel == 0 && w.in >= 16 * w.out && is_absent(p.axis[1]) && is_absent(p.axis[2]);
  return p.channels == 1 && (is_global(p) || long_1d);
}

}  // namespace

#define STN_CHOOSE(kernel) \
  (use_halve(p) ? halve::kernel : use_rows(p) ? rows::kernel : channels::kernel)

void max_pool(const PoolParams& p, In input, Out output, Out indices) {
  STN_CHOOSE(max_pool)(p, input, output, indices);
}

void max_pool_grad(const PoolParams& p, In grad, In indices, Out input_grad) {
  STN_CHOOSE(max_pool_grad)(p, grad, indices, input_grad);
}

void avg_pool(const PoolParams& p, In input, Out output) {
  (has_long_windows(p) ? global::avg_pool : STN_CHOOSE(avg_pool))(p, input, output);
}

void avg_pool_grad(const PoolParams& p, In grad, Out input_grad) {
  (is_global(p) ? global::avg_pool_grad : STN_CHOOSE(avg_pool_grad))(p, grad, input_grad);
}

}  // namespace stn
