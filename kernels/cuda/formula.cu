// Evaluates one of the small functions in common/formulas.h, whose inputs are a and b. The forward
// pass has one thread per sample. The backward pass has one thread per input value of each sample.
//
//   kFormula   the Formula to evaluate
//   kBackward  true for the backward pass, which writes a's gradient to `results` and b's
//              gradient to `b_grad`
#include "cuda/threads.h"

#include "common/formulas.h"

namespace stn {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_formula(const __grid_constant__ FormulaParams p, i64 count, Divisor inputs, const R* grad,
                const R* a, const R* b, R* results, R* b_grad) {
  I n = block_number() * I(blockDim.x) + I(threadIdx.x);
  if (n >= count) return;
  if (!kBackward) return formula_at<R, D>(p, kFormula, n, a, b, results);
  const int input_index = int(take_digit(n, inputs));
  formula_grad_at<R, D>(p, kFormula, n, input_index, grad, a, b, results, b_grad);
}

}  // namespace stn
