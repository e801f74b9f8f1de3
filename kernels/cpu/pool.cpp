// Chooses among the pooling kernels that pool.h lists.
#include "cpu/pool.h"

namespace stn {
namespace {

bool halves(const Window& w) {
  const bool regular = w.kernel == 2 && w.stride == 2 && w.padding == 0 && w.dilation == 1;
  return regular ? w.out == w.in / 2 : w.kernel == 0 && w.in == 2 * w.out;
}

bool use_halve(const PoolParams& p) {
  const Window& z = p.axis[2];
  return halves(p.axis[0]) && halves(p.axis[1]) && z.in == 1 && z.out == 1 && z.padding == 0 &&
         p.dtype <= kBFloat16 && !has_huge_planes(p);
}

bool use_rows(const PoolParams& p) {
  return p.channels == 1 && p.dtype != kInt64 && !has_huge_planes(p);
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

void avg_pool(const PoolParams& p, In input, Out output) { STN_CHOOSE(avg_pool)(p, input, output); }

void avg_pool_grad(const PoolParams& p, In grad, Out input_grad) {
  STN_CHOOSE(avg_pool_grad)(p, grad, input_grad);
}

}  // namespace stn
