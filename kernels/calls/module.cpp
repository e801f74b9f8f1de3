// The native call path: a Python extension that repeats what Python has checked and planned.
//
// It knows no operator. Whatever it has no signature or plan for is left to Python, which gives the
// same results. Unlike the kernels it is built against the user's torch, by stn/backends/_calls.
#include "calls/node.h"

namespace stn {
namespace {

// A callee is known by its address, so none that a table has seen may be freed.
uint64_t address_of(PyObject* callee) { return reinterpret_cast<uintptr_t>(callee); }
void keep_for_good(PyObject* callee) { Py_INCREF(callee); }

PyObject* to_python(c10::ArrayRef<at::Tensor> tensors, bool single) {
  if (single) return THPVariable_Wrap(tensors[0]);
  py::tuple result(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) result[i] = tensors[i];
  return result.release().ptr();
}

// function(*arguments, **keywords), for a function that only hands its tensors to operators.
PyObject* call_function(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3 && PyTuple_Check(args[1]) && PyDict_Check(args[2]),
                   "expected a function, a tuple and a dict");
  Signature signature(address_of(args[0]), at::GradMode::is_enabled());
  if (!is_eager() || !signature.add_arguments(args[1], args[2])) {
    return PyObject_Call(args[0], args[1], args[2]);
  }
  if (const auto replay = Table<Replay>::get().find(signature)) {
    Tensors results;
    {
      const py::gil_scoped_release released;
      results = (*replay)->follow(signature.tensors);
    }
    return to_python(results, (*replay)->single);
  }
  Watch watch(signature);
  auto result = py::reinterpret_steal<py::object>(PyObject_Call(args[0], args[1], args[2]));
  if (const auto replay = result ? watch.learn(result, true) : nullptr) {
    keep_for_good(args[0]);
    Table<Replay>::get().insert(signature, replay);
  }
  return result.release().ptr();
  END_HANDLE_TH_ERRORS
}

// An operator's outputs for a tuple of arguments, or None if Python must serve the call.
// Unless `Eager`, the caller has seen to autograd and to every mode, and only the kernels run.
template <bool Eager>
PyObject* call_operator(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 2 && PyTuple_Check(args[1]), "expected an operator and a tuple");
  Signature signature(address_of(args[0]), Eager && at::GradMode::is_enabled());
  if ((Eager && !is_eager()) || !signature.add_arguments(args[1], nullptr)) Py_RETURN_NONE;
  std::optional<PlanPointer> plan = Table<Plan>::get().find(signature);
  if (!plan) {
    const py::object record =
        py::handle(args[0]).attr("record")(py::handle(args[1]), signature.tracked);
    plan = record.is_none() ? nullptr : std::make_shared<const Plan>(record);
    keep_for_good(args[0]);
    Table<Plan>::get().insert(signature, *plan);
  }
  if (!*plan) Py_RETURN_NONE;
  {
    const py::gil_scoped_release released;
    carry_out(*plan, signature.tensors);
  }
  if (Eager) Watch::note(*plan, signature.tensors);
  const size_t outputs = (*plan)->program.outputs;
  return to_python({signature.tensors.end() - outputs, outputs}, outputs == 1);
  END_HANDLE_TH_ERRORS
}

PyObject* forget(PyObject*, PyObject*) {
  Table<Replay>::get().clear();
  Table<Plan>::get().clear();
  Py_RETURN_NONE;
}

PyObject* known(PyObject*, PyObject*) {
  return Py_BuildValue("nn", Table<Plan>::get().size(), Table<Replay>::get().size());
}

PyCFunction fast(PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyMethodDef methods[] = {
    {"call_function", fast(call_function), METH_FASTCALL, nullptr},
    {"call_operator", fast(call_operator<true>), METH_FASTCALL, nullptr},
    {"run_kernels", fast(call_operator<false>), METH_FASTCALL, nullptr},
    {"forget", forget, METH_NOARGS, "Drop every plan and replay."},
    {"known", known, METH_NOARGS, "How many plans and replays there are."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "stn_calls", nullptr, -1, methods};

}  // namespace
}  // namespace stn

PyMODINIT_FUNC PyInit_stn_calls() { return PyModule_Create(&stn::definition); }
