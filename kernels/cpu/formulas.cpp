// Evaluates the small per-sample functions in common/formulas.h. Only one thread is used, because
// even a whole batch is too little work to benefit from several threads.
#include "cpu/elements.h"
#include "cpu/kernels.h"
#include "cpu/tiles.h"

#include "common/formulas.h"

namespace stn {

void formula(const FormulaParams& p, In a, In b, Out result) {
  with_precision_and_rank(p.dtype == kFloat64, p.ndim, [&](auto real, auto d) {
    using R = decltype(real);
    for (i64 n = 0; n < p.batch; ++n)
      formula_at<R, d>(p, int(p.formula), n, (const R*)a, (const R*)b, (R*)result);
  });
}

void formula_grad(const FormulaParams& p, In grad, In a, In b, Out a_grad, Out b_grad) {
  with_precision_and_rank(p.dtype == kFloat64, p.ndim, [&](auto real, auto d) {
    using R = decltype(real);
    for (i64 n = 0; n < p.batch; ++n) {
      for (int along = 0; along < p.count[0] + p.count[1]; ++along) {
        formula_grad_at<R, d>(p, int(p.formula), n, along, (const R*)grad, (const R*)a, (const R*)b,
                              (R*)a_grad, (R*)b_grad);
      }
    }
  });
}

}  // namespace stn
