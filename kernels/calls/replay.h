// Plans and replays. A plan describes one call of one operator. A replay is the sequence of
// operator calls that a Python function makes. It is recorded while the function runs once, and
// afterward it runs instead of the function.
#pragma once

#include <c10/core/SafePyObject.h>
#include <torch/csrc/PyInterpreter.h>

#include <set>

#include "calls/program.h"

namespace stn {

// Everything needed to run one operator call. It is built from the dict that Operator.record
// returns (stn/functional/_ops/operator.py).
struct Plan {
  Program program;
  std::string node;          // the autograd node's name; empty if no gradient is needed
  std::vector<size_t> kept;  // indices of the inputs and outputs to save for backward
  c10::SafePyObject rule;    // rule(grad, needed, kept) returns the inputs' gradients
  uint64_t number;           // a unique ID; odd, so it never equals a Python object's address

  explicit Plan(const py::dict& record)
      : program(record),
        node(record["node"].cast<std::string>()),
        kept(record["kept"].cast<decltype(kept)>()),
        rule(py::object(record["rule"]).release().ptr(), getPyInterpreter()) {
    static std::atomic<uint64_t> count;
    number = 2 * count++ + 1;
  }
};

using PlanPointer = std::shared_ptr<const Plan>;

// Runs the plan's program, and adds an autograd node if gradients are needed. On entry `buffers`
// holds the inputs, and the outputs are appended to it.
inline void run_plan(const PlanPointer& plan, Tensors& buffers);

// The recorded operator calls of a Python function. Tensors are referred to by number: first the
// function's arguments, then the outputs of each call in order.
struct Replay {
  static constexpr int kNone = -1;
  struct Call {
    PlanPointer plan;
    std::vector<int> inputs;
  };

  std::vector<Call> calls;
  std::vector<int> results;
  bool single;  // true if the function returns one tensor, false if it returns a tuple

  Tensors execute(Tensors& tensors) const {
    for (const Call& call : calls) {
      Tensors buffers;
      for (const int number : call.inputs) buffers.push_back(tensors[number]);
      run_plan(call.plan, buffers);
      std::move(buffers.begin() + call.inputs.size(), buffers.end(), std::back_inserter(tensors));
    }
    Tensors chosen;
    for (const int number : results)
      chosen.push_back(number == kNone ? at::Tensor() : tensors[number]);
    return chosen;
  }
};

// Records the operators that this thread calls during the recorder's lifetime. The recording is
// abandoned if it meets a tensor that is neither an argument nor the output of a recorded operator,
// such as the result of a torch function. A replay could not reproduce that tensor.
class ReplayRecorder {
 public:
  // Creates an inactive recorder. It records nothing, and hides calls from any enclosing recorder.
  ReplayRecorder() : outer_(std::exchange(current_, this)) {}

  explicit ReplayRecorder(const Signature& signature) : ReplayRecorder() {
    // Don't record if the same tensor is passed twice, because we could not tell which of the two
    // arguments an operator received.
    for (const at::Tensor& tensor : signature.tensors) {
      if (number_of(tensor)) return;
      tensors_.push_back(tensor);
    }
    argument_count_ = int(tensors_.size());
    replay_ = std::make_shared<Replay>();
  }

  ReplayRecorder(const ReplayRecorder&) = delete;
  ~ReplayRecorder() { current_ = outer_; }

  static void record_call(const PlanPointer& plan, const Tensors& buffers) {
    if (current_ && current_->replay_) current_->add(plan, buffers);
  }

  // Returns the recorded replay that produces `result`, or null if there is none. If `uses_all` is
  // true, it also returns null when a tensor argument was not passed to any operator. The function
  // may have read that tensor's values in Python, as it does for a `pad` or `fill` argument.
  std::shared_ptr<const Replay> finish(py::handle result, bool uses_all) {
    if (!replay_ || (uses_all && int(used_.size()) < argument_count_)) return nullptr;
    replay_->single = THPVariable_Check(result.ptr());
    if (!replay_->single && !PyTuple_CheckExact(result.ptr())) return nullptr;
    const py::tuple items =
        replay_->single ? py::tuple(py::make_tuple(result)) : result.cast<py::tuple>();
    for (const py::handle item : items) {
      std::optional<int> number;
      if (item.is_none()) number = Replay::kNone;
      if (THPVariable_Check(item.ptr())) number = number_of(THPVariable_Unpack(item.ptr()));
      if (!number) return nullptr;
      replay_->results.push_back(*number);
    }
    return replay_;
  }

 private:
  std::optional<int> number_of(const at::Tensor& tensor) const {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (tensors_[i].is_same(tensor)) return int(i);
    }
    return std::nullopt;
  }

  void add(const PlanPointer& plan, const Tensors& buffers) {
    const auto outputs = buffers.end() - plan->program.outputs;
    Replay::Call call{plan, {}};
    for (auto input = buffers.begin(); input != outputs; ++input) {
      const std::optional<int> number = number_of(*input);
      if (!number) {
        replay_.reset();
        return tensors_.clear();
      }
      call.inputs.push_back(*number);
      if (*number < argument_count_) used_.insert(*number);
    }
    replay_->calls.push_back(std::move(call));
    tensors_.append(outputs, buffers.end());
  }

  static inline thread_local ReplayRecorder* current_ = nullptr;
  ReplayRecorder* outer_;
  Tensors tensors_;
  int argument_count_ = 0;
  std::set<int> used_;  // the numbers of the arguments that were passed to an operator
  std::shared_ptr<Replay> replay_;
};

}  // namespace stn
