// Small functions of one sample's transformation parameters or matrices. They are written in C++
// because each would need dozens of operator calls in PyTorch. stn/backends/reference/formulas.py
// has the reference implementations, and explains each function.
//
// Every matrix is affine, with D rows and D + 1 columns. Include this file after the header that
// defines `read` and `write` for the target device (CPU or CUDA).
#pragma once

#include "common/dual.h"
#include "common/params.h"

namespace stn {

// For one sample, each input and output tensor of a formula holds at most this many numbers.
constexpr int kMaxFormulaValues = 12;

template <class T, int D>
struct Formulas {
  static constexpr int W = D + 1, kAngles = D == 2 ? 1 : 3;
  const double* constants;

  STN_INLINE static void rotation(const T* angles, T (&rotation_matrix)[D][D]) {
    if constexpr (D == 2) {
      rotation_matrix[0][0] = rotation_matrix[1][1] = angles[0].cos();
      rotation_matrix[1][0] = angles[0].sin();
      rotation_matrix[0][1] = T(0) - rotation_matrix[1][0];
    } else {
      // Rodrigues' formula. Adding 1e-12 keeps the square root's gradient finite at angle 0.
      const T square = angles[0].squared() + angles[1].squared() + angles[2].squared();
      const T angle = (square + 1e-12).root();
      const T first = angle.sin() / angle, second = T(2) * ((angle * 0.5).sin() / angle).squared();
      STN_UNROLL
      for (int i = 0; i < 3; ++i) {
        const int j = (i + 1) % 3, k = (i + 2) % 3;
        rotation_matrix[i][i] = T(1) - second * (angles[j].squared() + angles[k].squared());
        rotation_matrix[i][j] = second * angles[i] * angles[j] - first * angles[k];
        rotation_matrix[j][i] = second * angles[i] * angles[j] + first * angles[k];
      }
    }
  }

  // Builds the affine matrix `theta` from `parameters`. That array starts with the translation. If
  // `Rotates` is true, the rotation angles follow. If `Scales` is true, the last element is the
  // logarithm of the scale factor.
  template <bool Rotates, bool Scales>
  STN_INLINE void motion(const T* parameters, T* theta) const {
    const double* aspect = constants;
    T rotation_matrix[D][D], scale = 1;
    if constexpr (Rotates) rotation(parameters + D, rotation_matrix);
    if constexpr (Scales) scale = parameters[D + Rotates * kAngles].exp();
    STN_UNROLL
    for (int i = 0; i < D; ++i) {
      STN_UNROLL
      for (int j = 0; j < D; ++j)
        theta[i * W + j] =
            scale * (Rotates ? rotation_matrix[i][j] * (T(aspect[j]) / T(aspect[i])) : T(i == j));
      theta[i * W + D] = parameters[i];
    }
  }

  STN_INLINE void placement(const T* angles, const T* scale_and_shift, T* theta) const {
    const double *source = constants, *canvas = constants + D, max_shift = constants[2 * D];
    const T scale = scale_and_shift[0];
    T rotation_matrix[D][D];
    rotation(angles, rotation_matrix);
    STN_UNROLL
    for (int i = 0; i < D; ++i) {
      T shift = 0;
      STN_UNROLL
      for (int j = 0; j < D; ++j) {
        const T inverse = rotation_matrix[j][i] / (scale * T(source[i]) * 0.5);
        const T shift_range =
            max_shift < 0 ? (T(canvas[j]) - scale * source[j]).at_least(0) * 0.5 : T(max_shift);
        theta[i * W + j] = inverse * T(canvas[j]) * 0.5;
        shift = shift - inverse * (scale_and_shift[1 + j] * shift_range);
      }
      theta[i * W + D] = shift;
    }
  }

  STN_INLINE static void compose(const T* first, const T* second, T* theta) {
    STN_UNROLL
    for (int at = 0; at < D * W; ++at) {
      const int i = at / W, j = at % W;
      theta[at] = j == D ? first[at] : T(0);
      STN_UNROLL
      for (int k = 0; k < D; ++k) theta[at] = theta[at] + first[i * W + k] * second[k * W + j];
    }
  }

  STN_INLINE T penalty(const T* theta) const {
    const double *aspect = constants, *weights = constants + D;
    T jacobian[D][D], displacement = 0, roughness = 0, stretch = 0;
    STN_UNROLL
    for (int j = 0; j < D; ++j) {
      T length = 0;
      STN_UNROLL
      for (int i = 0; i < D; ++i) {
        jacobian[i][j] = theta[i * W + j] * (T(aspect[i]) / T(aspect[j]));
        const T change = jacobian[i][j] - T(i == j);
        displacement = displacement + (change * aspect[j]).squared() * (8.0 / 27);
        roughness = roughness + change.squared();
        length = length + jacobian[i][j].squared();
      }
      displacement = displacement + (theta[j * W + D] * aspect[j]).squared();
      stretch = stretch + length.at_least(1e-12).log().squared() * (0.25 / D);
    }
    T volume = jacobian[0][0] * jacobian[1][1] - jacobian[0][1] * jacobian[1][0];
    if constexpr (D == 3) {
      volume =
          volume * jacobian[2][2] +
          jacobian[2][0] * (jacobian[0][1] * jacobian[1][2] - jacobian[0][2] * jacobian[1][1]) +
          jacobian[2][1] * (jacobian[0][2] * jacobian[1][0] - jacobian[0][0] * jacobian[1][2]);
    }
    const T terms[4] = {displacement, stretch, volume.value >= 0 ? T(0) : T(0) - volume, roughness};
    T total = 0;
    STN_UNROLL
    for (int k = 0; k < 4; ++k) total = weights[k] != 0 ? total + terms[k] * weights[k] : total;
    return total;
  }

  STN_INLINE static T drift(const T* before, const T* after) {
    T distance = 0, spread = 1e-6;
    STN_UNROLL
    for (int at = 0; at < D * W; ++at) {
      const bool linear = at % W < D;
      distance = distance + (before[at] - after[at]).squared() * (linear ? 0.25 : 1);
      if (linear) spread = spread + (before[at].squared() + after[at].squared()) * 0.25;
    }
    return distance / spread;
  }

  // Returns the largest squared distance, in input pixels, between the positions that two
  // neighboring output pixels sample. Each output axis (a column of theta) has its own distance. If
  // several axes tie for the maximum, the gradient is divided equally among them.
  STN_INLINE T footprint(const T* theta) const {
    T widest = 0;
    int ties = 0;
    STN_UNROLL
    for (int j = 0; j < D; ++j) {
      T length = 0;
      STN_UNROLL
      for (int i = 0; i < D; ++i) {
        T step = theta[i * W + j] * constants[i * D + j];
        if (!(magnitude(step.value) <= T(kWidestStep).value))
          step = step.value - step.value == 0 ? kWidestStep : 0;
        length = length + step.squared();
      }
      if (length.value > widest.value) widest = {length.value, 0}, ties = 0;
      if (length.value == widest.value) widest.slope += length.slope, ++ties;
    }
    return {widest.value, widest.slope / ties};
  }

  STN_INLINE void evaluate(int formula, const T* a, const T* b, T* out) const {
    if (formula == kAttention) motion<false, true>(a, out);
    if (formula == kRigid) motion<true, false>(a, out);
    if (formula == kSimilarity) motion<true, true>(a, out);
    if (formula == kPlacement) placement(a, b, out);
    if (formula == kCompose) compose(a, b, out);
    if (formula == kPenalty) out[0] = penalty(a);
    if (formula == kDrift) out[0] = drift(a, b);
    if (formula == kFootprint) out[0] = footprint(a);
  }
};

// Computes the outputs of sample n, and their derivatives with respect to one input value. The
// input values of a sample are numbered from 0, first those in `a` and then those in `b`. `along`
// is the number of the chosen value, or -1 if no derivative is needed.
template <class R, int D>
STN_INLINE void evaluate_sample(const FormulaParams& p, int formula, i64 n, int along, const R* a,
                                const R* b, Dual<R> (&out)[kMaxFormulaValues]) {
  Dual<R> inputs[2][kMaxFormulaValues];
  STN_UNROLL
  for (int k = 0; k < kMaxFormulaValues; ++k) {
    if (k < p.count[0]) inputs[0][k] = {read<R>(a + n * p.batch_stride[0] + k), R(along == k)};
    if (k < p.count[1])
      inputs[1][k] = {read<R>(b + n * p.batch_stride[1] + k), R(along == p.count[0] + k)};
  }
  Formulas<Dual<R>, D>{p.constants}.evaluate(formula, inputs[0], inputs[1], out);
}

template <class R, int D>
STN_INLINE void formula_at(const FormulaParams& p, int formula, i64 n, const R* a, const R* b,
                           R* result) {
  Dual<R> out[kMaxFormulaValues];
  evaluate_sample<R, D>(p, formula, n, -1, a, b, out);
  STN_UNROLL
  for (int k = 0; k < kMaxFormulaValues; ++k) {
    if (k < p.outputs) write(result + n * p.outputs + k, out[k].value);
  }
}

// Writes the gradient with respect to one input value of sample n. The input values of a sample are
// numbered from 0, first those in `a` and then those in `b`. `along` is the number of the chosen
// value.
template <class R, int D>
STN_INLINE void formula_grad_at(const FormulaParams& p, int formula, i64 n, int along,
                                const R* grad, const R* a, const R* b, R* a_grad, R* b_grad) {
  Dual<R> out[kMaxFormulaValues];
  evaluate_sample<R, D>(p, formula, n, along, a, b, out);
  R sum = 0;
  STN_UNROLL
  for (int k = 0; k < kMaxFormulaValues; ++k) {
    if (k < p.outputs) sum += out[k].slope * read<R>(grad + n * p.outputs + k);
  }
  const i64 in_b = along - p.count[0];
  write(in_b < 0 ? a_grad + n * p.count[0] + along : b_grad + n * p.count[1] + in_b, sum);
}

}  // namespace stn
