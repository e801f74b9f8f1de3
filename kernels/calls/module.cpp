// The native call path: a Python extension that repeats calls that Python has already checked and
// planned.
//
// It contains no code for any specific operator. A call that has no signature (signature.h) or no
// plan (replay.h) runs in Python, with the same results. Unlike the kernels, this extension is
// compiled against the user's installed torch, by stn/backends/_calls.
#include "calls/node.h"

namespace stn {
namespace {

// The caches identify a Python function or operator by its address. A cached one must therefore
// never be freed, or another object could get the same address.
uint64_t address_of(PyObject* callee) { return reinterpret_cast<uintptr_t>(callee); }
void keep_alive_forever(PyObject* callee) { Py_INCREF(callee); }

PyObject* to_python(c10::ArrayRef<at::Tensor> tensors, bool single) {
  if (single) return THPVariable_Wrap(tensors[0]);
  py::tuple result(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) result[i] = tensors[i];
  return result.release().ptr();
}

// Returns function(*arguments, **keywords). The first call runs in Python and its operator calls
// are recorded. Later calls with the same signature replay them without Python. The function must
// do nothing with its tensors except pass them to our operators.
PyObject* call_function(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3 && PyTuple_Check(args[1]) && PyDict_Check(args[2]),
                   "call_function takes three arguments: a function, a tuple and a dict");
  Signature signature(address_of(args[0]), at::GradMode::is_enabled());
  if (!is_eager() || !signature.add_arguments(args[1], args[2])) {
    return PyObject_Call(args[0], args[1], args[2]);
  }
  if (const auto replay = Table<Replay>::get().find(signature)) {
    Tensors results;
    {
      const py::gil_scoped_release released;
      results = (*replay)->execute(signature.tensors);
    }
    return to_python(results, (*replay)->single);
  }
  ReplayRecorder recorder(signature);
  auto result = py::reinterpret_steal<py::object>(PyObject_Call(args[0], args[1], args[2]));
  if (const auto replay = result ? recorder.finish(result, true) : nullptr) {
    keep_alive_forever(args[0]);
    Table<Replay>::get().insert(signature, replay);
  }
  return result.release().ptr();
  END_HANDLE_TH_ERRORS
}

// Runs an operator on a tuple of arguments and returns its outputs. Returns None if the call must
// run in Python instead. If `Eager` is false, only the kernels run, because the caller has already
// handled autograd and torch's dispatch modes.
template <bool Eager>
PyObject* call_operator(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 2 && PyTuple_Check(args[1]),
                   "an operator call takes two arguments: the operator and a tuple");
  Signature signature(address_of(args[0]), Eager && at::GradMode::is_enabled());
  if ((Eager && !is_eager()) || !signature.add_arguments(args[1], nullptr)) Py_RETURN_NONE;
  std::optional<PlanPointer> plan = Table<Plan>::get().find(signature);
  if (!plan) {
    const py::object record =
        py::handle(args[0]).attr("record")(py::handle(args[1]), signature.tracked);
    plan = record.is_none() ? nullptr : std::make_shared<const Plan>(record);
    keep_alive_forever(args[0]);
    Table<Plan>::get().insert(signature, *plan);
  }
  if (!*plan) Py_RETURN_NONE;
  {
    const py::gil_scoped_release released;
    run_plan(*plan, signature.tensors);
  }
  if (Eager) ReplayRecorder::record_call(*plan, signature.tensors);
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

PyCFunction as_method(PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyMethodDef methods[] = {
    {"call_function", as_method(call_function), METH_FASTCALL, nullptr},
    {"call_operator", as_method(call_operator<true>), METH_FASTCALL, nullptr},
    {"run_kernels", as_method(call_operator<false>), METH_FASTCALL, nullptr},
    {"forget", forget, METH_NOARGS, "Clear the caches of plans and replays."},
    {"known", known, METH_NOARGS, "Return the numbers of cached plans and cached replays."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "stn_calls", nullptr, -1, methods};

}  // namespace
}  // namespace stn

PyMODINIT_FUNC PyInit_stn_calls() { return PyModule_Create(&stn::definition); }
