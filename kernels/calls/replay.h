// A plan is one operator's call. A replay is what a Python function does with operators: it is
// learned by watching the function once, and followed from then on in the function's place.
#pragma once

#include <c10/core/SafePyObject.h>
#include <torch/csrc/PyInterpreter.h>

#include <set>

#include "calls/program.h"

namespace stn {

// Made from Operator.record in stn/functional/_ops/operator.py.
struct Plan {
  Program program;
  std::string node;          // the autograd node's name, or empty if the call isn't tracked
  std::vector<size_t> kept;  // the inputs and outputs that backward needs
  c10::SafePyObject rule;    // rule(grad, needed, kept) gives the inputs' gradients
  uint64_t number;           // odd, so that it is no callee's address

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

// Runs the program and records the node. Takes the inputs, and leaves the outputs after them.
inline void carry_out(const PlanPointer& plan, Tensors& buffers);

// Tensors are numbered as they appear: the function's, and then each call's outputs.
struct Replay {
  static constexpr int kNone = -1;
  struct Call {
    PlanPointer plan;
    std::vector<int> inputs;
  };

  std::vector<Call> calls;
  std::vector<int> results;
  bool single;  // whether the result is a tensor, and not a sequence

  Tensors follow(Tensors& tensors) const {
    for (const Call& call : calls) {
      Tensors buffers;
      for (const int number : call.inputs) buffers.push_back(tensors[number]);
      carry_out(call.plan, buffers);
      std::move(buffers.begin() + call.inputs.size(), buffers.end(), std::back_inserter(tensors));
    }
    Tensors chosen;
    for (const int number : results)
      chosen.push_back(number == kNone ? at::Tensor() : tensors[number]);
    return chosen;
  }
};

// Notes the operators that this thread calls while it lives. A tensor from anywhere else, such as
// one of torch's own functions, shows that the function does more than a replay can.
class Watch {
 public:
  // Hides what is called from the watch outside, and learns nothing.
  Watch() : outer_(std::exchange(current_, this)) {}

  explicit Watch(const Signature& signature) : Watch() {
    // Were one tensor given twice, there would be no telling which a call took.
    for (const at::Tensor& tensor : signature.tensors) {
      if (number_of(tensor)) return;
      tensors_.push_back(tensor);
    }
    given_ = int(tensors_.size());
    replay_ = std::make_shared<Replay>();
  }

  Watch(const Watch&) = delete;
  ~Watch() { current_ = outer_; }

  static void note(const PlanPointer& plan, const Tensors& buffers) {
    if (current_ && current_->replay_) current_->add(plan, buffers);
  }

  // The replay that gives this result, or null. With `uses_all`, there is none if a tensor went to
  // no operator: the function may have read its values, as it does those of a `pad` or a `fill`.
  std::shared_ptr<const Replay> learn(py::handle result, bool uses_all) {
    if (!replay_ || (uses_all && int(used_.size()) < given_)) return nullptr;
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
      if (*number < given_) used_.insert(*number);
    }
    replay_->calls.push_back(std::move(call));
    tensors_.append(outputs, buffers.end());
  }

  static inline thread_local Watch* current_ = nullptr;
  Watch* outer_;
  Tensors tensors_;
  int given_ = 0;
  std::set<int> used_;  // of the given ones
  std::shared_ptr<Replay> replay_;
};

}  // namespace stn
