// The autograd node that all operators use. The first backward pass calls the operator's gradient
// function in Python. If that call can be recorded as a replay (replay.h), later backward passes
// need neither Python nor the GIL.
#pragma once

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "calls/replay.h"

namespace stn {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using autograd::variable_list;

// Returns the gradients of an operator's inputs. It uses a cached replay if there is one, and
// otherwise calls the operator's gradient function in Python and tries to record it.
inline variable_list gradients(const Plan& plan, const at::Tensor& grad,
                               const std::vector<bool>& needed, const variable_list& kept) {
  if (!grad.defined()) return variable_list(needed.size());
  Signature signature(plan.number, at::GradMode::is_enabled());
  signature.words.append(needed.begin(), needed.end());
  bool plain = is_eager() && signature.add(grad);
  for (const at::Tensor& tensor : kept) plain = plain && signature.add(tensor);
  if (const auto replay = plain ? Table<Replay>::get().find(signature) : std::nullopt) {
    const Tensors results = (*replay)->execute(signature.tensors);
    return {results.begin(), results.end()};
  }

  const py::gil_scoped_acquire gil;
  ReplayRecorder recorder(signature);
  const py::tuple arguments = py::make_tuple(grad, needed, kept);
  const auto result = py::reinterpret_steal<py::object>(
      PyObject_CallObject(plan.rule.ptr(getPyInterpreter()), arguments.ptr()));
  if (!result) throw_python_error();
  if (const auto replay = plain ? recorder.finish(result, false) : nullptr) {
    Table<Replay>::get().insert(signature, replay);
  }
  variable_list results;
  for (const py::handle item : result) {
    results.push_back(item.is_none() ? at::Tensor() : item.cast<at::Tensor>());
  }
  return results;
}

class Backward final : public autograd::Node {
 public:
  Backward(PlanPointer plan, autograd::edge_list&& edges)
      : Node(std::move(edges)), plan_(std::move(plan)) {}

  void save(const Tensors& buffers) {
    for (const size_t number : plan_->kept) saved_.emplace_back(buffers[number], is_output(number));
  }

  std::string name() const override { return plan_->node; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (autograd::SavedVariable& variable : saved_) variable.reset_data();
  }

  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    args.collect(plan_->number);
    for (size_t i = 0; i < saved_.size(); ++i) args.collect(saved_[i], is_output(plan_->kept[i]));
  }

  // Compiled autograd traces `gradients` with fake tensors. Fake tensors cannot be replayed, so the
  // trace always goes through the gradient function in Python.
  variable_list apply_with_saved(const variable_list& grads,
                                 compiled::SwapSavedVariables& swap) override {
    swap.before(saved_);
    const variable_list kept = unpack();
    const auto function = [plan = plan_, needed = needed()](const variable_list& grads,
                                                            const autograd::ivalue_list& values) {
      variable_list kept;
      for (const c10::IValue& value : values) kept.push_back(value.toTensor());
      return gradients(*plan, grads[0], needed, kept);
    };
    const auto& python = compiled::getPyCompilerInterface();
    const std::vector<at::TypePtr> schema(kept.size(), at::TensorType::get());
    const std::string bound =
        python->bind_function(swap.get_py_compiler(), name(), function, schema, true, true);
    using Metadata = std::vector<std::optional<autograd::InputMetadata>>;
    variable_list results = python->call_function(
        swap.get_py_compiler(), "apply_functional", bound, grads, {kept.begin(), kept.end()},
        compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges())));
    swap.after(saved_);
    return results;
  }

 private:
  variable_list apply(variable_list&& grads) override {
    return gradients(*plan_, grads[0], needed(), unpack());
  }

  // Returns whether a saved buffer is the operator's first output. Only that output is
  // differentiable, so only that output has this node as its grad_fn. Its buffer follows the
  // inputs, and num_outputs() is the number of those inputs.
  bool is_output(size_t buffer) const { return buffer == num_outputs(); }

  std::vector<bool> needed() const {
    std::vector<bool> flags(num_outputs());
    for (size_t i = 0; i < flags.size(); ++i) flags[i] = task_should_compute_output(i);
    return flags;
  }

  variable_list unpack() {
    const std::lock_guard lock(mutex_);
    variable_list kept;
    for (const autograd::SavedVariable& variable : saved_)
      kept.push_back(variable.unpack(getptr()));
    return kept;
  }

  PlanPointer plan_;
  std::vector<autograd::SavedVariable> saved_;
};

// Creates an autograd node. Older versions of torch hold nodes in a shared_ptr instead of an
// intrusive_ptr, and need a deleter that frees a long graph without recursion.
template <class T, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>(std::forward<Arguments>(arguments)...);
  } else {
    return std::shared_ptr<T>(new T(std::forward<Arguments>(arguments)...),
                              [](auto* node) { deleteNode(node); });
  }
}

inline void run_plan(const PlanPointer& plan, Tensors& buffers) {
  const size_t inputs = buffers.size();
  plan->program.run(buffers);
  if (plan->node.empty()) return;
  // Hooks may call operators too. This inactive recorder keeps those calls out of any replay that
  // is being recorded.
  const ReplayRecorder inactive_recorder;
  const at::ArrayRef<at::Tensor> sources(buffers.data(), inputs);
  const auto node = make_node<Backward>(plan, autograd::collect_next_edges(sources));
  autograd::set_history(buffers[inputs], node);
  node->save(buffers);
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  autograd::fire_node_creation_hooks(node);
#endif
}

}  // namespace stn
