// Call signatures, and the caches that use them as keys. A signature encodes everything that can
// affect how a call runs (shapes, strides, dtypes, devices and options) as a list of 64-bit words.
#pragma once

#include <ATen/Context.h>
#include <pthread.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Size.h>
#include <torch/csrc/autograd/python_variable.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

namespace stn {

using Tensors = c10::SmallVector<at::Tensor, 8>;

// Returns true if no torch dispatch mode, tracer or function transform is active on this thread.
inline bool is_eager() {
  return c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_);
}

// Returns true for an ordinary strided tensor: one that is not a wrapper, is not a lazily negated
// view, and has no forward-mode tangent.
inline bool is_plain(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  static const c10::DispatchKeySet plain({Key::CPU, Key::CUDA, Key::ADInplaceOrView,
                                          Key::AutogradCPU, Key::AutogradCUDA, Key::AutocastCPU,
                                          Key::AutocastCUDA});
  return tensor.defined() && (tensor.key_set().raw_repr() & ~plain.raw_repr()) == 0 &&
         tensor.has_storage() && tensor.storage().data() &&
         !tensor.unsafeGetTensorImpl()->_fw_grad(0, tensor).defined();
}

// The cache key of a call. The `add` methods return false for an argument that cannot be encoded,
// and the call must then run in Python.
class Signature {
 public:
  using Words = c10::SmallVector<uint64_t, 64>;

  Words words;
  Tensors tensors;       // the tensor arguments, in order
  bool tracked = false;  // whether autograd must record the call

  // `callee` identifies the function or operator. If `tracking` is false, every tensor is treated
  // as if it did not require a gradient.
  Signature(uint64_t callee, bool tracking) : tracking_(tracking) {
    // The excluded dispatch keys show whether autocast is enabled.
    const auto excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
    words = {callee, excluded.raw_repr(), at::globalContext().deterministicAlgorithms()};
  }

  bool add(const at::Tensor& tensor) {
    if (!is_plain(tensor)) return false;
    const bool requires_grad = tracking_ && tensor.requires_grad();
    const bool aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAlignment == 0;
    put(kTensor, tensor.dim());
    const uint64_t dtype = uint64_t(tensor.scalar_type()), device = uint16_t(tensor.get_device());
    // The device index is -1 for the CPU.
    words.push_back(dtype << 32 | device << 16 | aligned << 1 | requires_grad);
    words.append(tensor.sizes().begin(), tensor.sizes().end());
    words.append(tensor.strides().begin(), tensor.strides().end());
    tensors.push_back(tensor);
    tracked |= requires_grad;
    return true;
  }

  // Adds one Python argument. Subclasses of the supported types are rejected, because they may
  // behave differently. The values 1, 1.0 and True give three different signatures.
  bool add(PyObject* value) {
    if (THPVariable_CheckExact(value)) return add(THPVariable_Unpack(value));
    if (PyTuple_CheckExact(value) || PyList_CheckExact(value) || THPSize_Check(value)) {
      put(kSequence, PySequence_Fast_GET_SIZE(value));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
        if (!add_scalar(PySequence_Fast_GET_ITEM(value, i))) return false;
      }
      return true;
    }
    return add_scalar(value);
  }

  // Adds a tuple of positional arguments and a dict of keyword arguments. `named` may be null.
  bool add_arguments(PyObject* positional, PyObject* named) {
    put(kSequence, PyTuple_GET_SIZE(positional));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(positional); ++i) {
      if (!add(PyTuple_GET_ITEM(positional, i))) return false;
    }
    PyObject *name, *value;
    for (Py_ssize_t at = 0; named && PyDict_Next(named, &at, &name, &value);) {
      if (!add_scalar(name) || !add(value)) return false;
    }
    return true;
  }

 private:
  enum Tag { kTensor, kSequence, kInteger, kFloat, kString, kDType, kNone, kBool };
  static constexpr uintptr_t kAlignment = 16;  // must equal ALIGNMENT in stn/backends/_program.py

  void put(Tag tag, uint64_t detail) { words.push_back(detail << 8 | tag); }

  bool add_scalar(PyObject* value) {
    if (PyLong_CheckExact(value)) {
      int overflow;
      words.append({kInteger, uint64_t(PyLong_AsLongLongAndOverflow(value, &overflow))});
      return !overflow;
    }
    if (PyFloat_CheckExact(value)) {
      words.append({kFloat, c10::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(value))});
    } else if (value == Py_None || PyBool_Check(value)) {
      put(value == Py_None ? kNone : kBool, value == Py_True);
    } else if (THPDtype_Check(value)) {
      put(kDType, uint64_t(reinterpret_cast<THPDtype*>(value)->scalar_type));
    } else if (PyUnicode_CheckExact(value) && PyUnicode_IS_COMPACT_ASCII(value)) {
      const size_t length = PyUnicode_GET_LENGTH(value), start = words.size() + 1;
      put(kString, length);
      words.resize(start + (length + 7) / 8, 0);
      std::memcpy(words.data() + start, PyUnicode_DATA(value), length);
    } else {
      return false;
    }
    return true;
  }

  bool tracking_;
};

// A thread-safe cache of plans or replays, with signatures as keys. Autograd's threads use it
// without holding the GIL. Destroying a value may wait for the GIL, so to avoid a deadlock, values
// are destroyed only after the mutex is released.
template <class Value>
class Table {
 public:
  using Pointer = std::shared_ptr<const Value>;

  // Returns the one global table. The table is never destroyed, because its values hold Python
  // objects and the interpreter may already have shut down at exit.
  static Table& get() {
    static Table* table = new Table;
    return *table;
  }

  std::optional<Pointer> find(const Signature& signature) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(signature.words);
    return found == entries_.end() ? std::nullopt : std::optional(found->second);
  }

  void insert(const Signature& signature, const Pointer& value) {
    Entries dropped;
    const std::lock_guard lock(mutex_);
    if (entries_.size() >= kMaxEntries) dropped.swap(entries_);
    entries_.emplace(signature.words, value);
  }

  void clear() {
    Entries dropped;
    const std::lock_guard lock(mutex_);
    dropped.swap(entries_);
  }

  size_t size() {
    const std::lock_guard lock(mutex_);
    return entries_.size();
  }

 private:
  struct Hash {
    size_t operator()(const Signature::Words& words) const {
      uint64_t hash = 0;
      for (const uint64_t word : words)
        hash = ((hash << 5 | hash >> 59) ^ word) * 0x9e3779b97f4a7c15;
      return hash;
    }
  };
  using Entries = std::unordered_map<Signature::Words, Pointer, Hash>;
  static constexpr size_t kMaxEntries = 4096;

  // Hold the mutex during fork(), so that a child process, such as a DataLoader worker, never
  // inherits a mutex that another thread has locked.
  Table() {
    const auto unlock = [] { get().mutex_.unlock(); };
    pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
  }

  std::mutex mutex_;
  Entries entries_;
};

}  // namespace stn
