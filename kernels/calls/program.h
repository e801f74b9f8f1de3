// The C++ version of Program in stn/backends/_program.py. A program allocates buffers, and then
// runs a list of steps (kernels, copies and zero fills) on them.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/Exceptions.h>

#include "calls/signature.h"

namespace stn {

namespace py = pybind11;

using Buffers = c10::SmallVector<const at::Tensor*, 8>;
using Action = std::function<void(const Buffers&)>;

// Throws the pending Python exception as a C++ exception that another thread can also handle. The
// caller must hold the GIL.
[[noreturn]] inline void throw_python_error() {
  python_error error;
  error.persist();
  throw std::move(error);
}

template <class Pointer>
Pointer from_address(py::handle address) {
  return reinterpret_cast<Pointer>(address.cast<uintptr_t>());
}

inline c10::SmallVector<const void*, 8> addresses_of(const Buffers& buffers) {
  c10::SmallVector<const void*, 8> addresses;
  for (const at::Tensor* buffer : buffers) addresses.push_back(buffer->const_data_ptr());
  return addresses;
}

// A step that calls a CPU kernel through its C entry point in kernels/cpu/api.cpp.
struct HostCall {
  std::string name;
  int (*entry)(const void* params, const void* const* buffers);
  std::string params;

  explicit HostCall(const py::dict& record)
      : name(record["name"].cast<std::string>()),
        entry(from_address<decltype(entry)>(record["entry"])),
        params(record["params"].cast<std::string>()) {}

  void operator()(const Buffers& buffers) const {
    auto addresses = addresses_of(buffers);
    addresses.push_back(nullptr);  // the kernel gets a null pointer if its last buffer is omitted
    if (entry(params.data(), addresses.data()) == 0) return;
    const py::gil_scoped_acquire gil;
    PyErr_Format(PyExc_MemoryError,
                 "the CPU kernel %s could not allocate its working memory; use a smaller input or "
                 "free some memory",
                 name.c_str());
    throw_python_error();
  }
};

// A step that launches a CUDA kernel on torch's current stream. Python supplies the addresses of
// the driver functions, so this file needs no CUDA headers or libraries.
struct GpuLaunch {
  using Handle = void*;
  using Size = unsigned;

  int (*current_stream)(int32_t device, Handle* stream);
  int (*current_context)(Handle*);
  int (*push_context)(Handle);
  int (*pop_context)(Handle*);
  int (*launch)(Handle, Size, Size, Size, Size, Size, Size, Size, Handle, const void**, void**);
  int (*error_name)(int, const char**);
  Handle context, function;
  int32_t device;
  std::array<Size, 2> grid;
  Size threads;
  std::vector<std::string> constants;

  explicit GpuLaunch(const py::dict& record)
      : current_stream(from_address<decltype(current_stream)>(record["current_stream"])),
        current_context(from_address<decltype(current_context)>(record["cuCtxGetCurrent"])),
        push_context(from_address<decltype(push_context)>(record["cuCtxPushCurrent_v2"])),
        pop_context(from_address<decltype(pop_context)>(record["cuCtxPopCurrent_v2"])),
        launch(from_address<decltype(launch)>(record["cuLaunchKernel"])),
        error_name(from_address<decltype(error_name)>(record["cuGetErrorName"])),
        context(from_address<Handle>(record["context"])),
        function(from_address<Handle>(record["function"])),
        device(record["device"].cast<int32_t>()),
        grid(record["grid"].cast<decltype(grid)>()),
        threads(record["threads"].cast<Size>()),
        constants(record["constants"].cast<decltype(constants)>()) {}

  void operator()(const Buffers& buffers) const {
    const auto addresses = addresses_of(buffers);
    c10::SmallVector<const void*, 16> parameters;
    for (const std::string& constant : constants) parameters.push_back(constant.data());
    for (const void* const& address : addresses) parameters.push_back(&address);

    Handle stream, current;
    TORCH_CHECK(current_stream(device, &stream) == 0,
                "could not get torch's current CUDA stream for GPU ", device);
    // The handle 1 names CUDA's legacy default stream (_LEGACY_STREAM in _driver.py).
    if (!stream) stream = reinterpret_cast<Handle>(1);
    // This thread's current context may belong to another GPU. A thread that autograd started may
    // have no context yet.
    check("cuCtxGetCurrent", current_context(&current));
    const bool switch_context = current != context;
    if (switch_context) check("cuCtxPushCurrent", push_context(context));
    const int status =
        launch(function, grid[0], grid[1], 1, threads, 1, 1, 0, stream, parameters.data(), nullptr);
    if (switch_context) check("cuCtxPopCurrent", pop_context(&current));
    check("cuLaunchKernel", status);
  }

  void check(const char* call, int status) const {
    if (status == 0) return;
    const char* name = nullptr;
    error_name(status, &name);
    TORCH_CHECK(false, call, " failed with ", name ? name : "an unknown error");
  }
};

inline Action action_of(const py::dict& record) {
  const auto kind = record["kind"].cast<std::string>();
  if (kind == "host") return HostCall(record);
  if (kind == "gpu") return GpuLaunch(record);
  TORCH_CHECK(kind == "zero" || kind == "copy", "a program step has the unknown kind '", kind,
              "'; expected host, gpu, zero or copy");
  return [is_copy = kind == "copy"](const Buffers& buffers) {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    is_copy ? buffers[0]->copy_(*buffers[1]) : buffers[0]->zero_();
  };
}

class Program {
 public:
  explicit Program(const py::dict& record) : outputs(record["outputs"].cast<size_t>()) {
    for (const py::handle entry : record["made"]) {
      const auto [sizes, strides, dtype] = entry.cast<std::tuple<Sizes, Sizes, py::object>>();
      allocations_.push_back(
          {sizes, strides, reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type});
    }
    for (const py::handle entry : record["steps"]) {
      const auto [action, buffers] = entry.cast<std::pair<py::dict, std::vector<size_t>>>();
      steps_.push_back({action_of(action), buffers});
    }
  }

  // Runs the program. On entry `buffers` holds the inputs, and the outputs are appended to it.
  void run(Tensors& buffers) const {
    const size_t inputs = buffers.size();
    const bool on_gpu = buffers[0].is_cuda();
    c10::OptionalDeviceGuard guard;
    if (on_gpu) guard.reset_device(buffers[0].device());
    // Allocate as torch.empty_strided does, but skip the dispatcher, and skip the filling of new
    // memory that deterministic mode adds.
    c10::Allocator* allocator =
        on_gpu ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
    const c10::DispatchKeySet keys(on_gpu ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
    for (const Layout& layout : allocations_) {
      buffers.emplace_back(at::detail::empty_strided_generic(layout.sizes, layout.strides,
                                                             allocator, keys, layout.dtype));
    }
    for (const ProgramStep& step : steps_) {
      Buffers chosen;
      for (const size_t number : step.buffers) chosen.push_back(&buffers[number]);
      step.action(chosen);
    }
    buffers.resize(inputs + outputs);
  }

  const size_t outputs;

 private:
  using Sizes = std::vector<int64_t>;
  struct Layout {
    Sizes sizes, strides;
    at::ScalarType dtype;
  };
  struct ProgramStep {
    Action action;
    std::vector<size_t> buffers;
  };

  // The buffers to allocate: first the outputs, then the temporary buffers.
  std::vector<Layout> allocations_;
  std::vector<ProgramStep> steps_;
};

}  // namespace stn
