// All that a call's plan may depend on, as a row of words, and the tables that it is looked up in.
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

// Whether no mode, trace or transform of torch's wants to see this thread's calls.
inline bool is_eager() {
  return c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_);
}

// Whether a tensor is just strided memory: no wrapper, no lazy negation, no tangent.
inline bool is_plain(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  static const c10::DispatchKeySet plain({Key::CPU, Key::CUDA, Key::ADInplaceOrView,
                                          Key::AutogradCPU, Key::AutogradCUDA, Key::AutocastCPU,
                                          Key::AutocastCUDA});
  return tensor.defined() && (tensor.key_set().raw_repr() & ~plain.raw_repr()) == 0 &&
         tensor.has_storage() && tensor.storage().data() &&
         !tensor.unsafeGetTensorImpl()->_fw_grad(0, tensor).defined();
}

// The `add` functions return false for what has no signature. Python then serves the call.
class Signature {
 public:
  using Words = c10::SmallVector<uint64_t, 64>;

  Words words;
  Tensors tensors;       // among the arguments, in order
  bool tracked = false;  // whether autograd must record the call

  // `callee` tells apart what is called. Tensors count as requiring no gradient unless `tracking`.
  Signature(uint64_t callee, bool tracking) : tracking_(tracking) {
    const auto excluded = c10::impl::tls_local_dispatch_key_set().excluded_;  // shows autocast
    words = {callee, excluded.raw_repr(), at::globalContext().deterministicAlgorithms()};
  }

  bool add(const at::Tensor& tensor) {
    if (!is_plain(tensor)) return false;
    const bool requires_grad = tracking_ && tensor.requires_grad();
    const bool aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAlignment == 0;
    put(kTensor, tensor.dim());
    const uint64_t dtype = uint64_t(tensor.scalar_type()), device = uint16_t(tensor.get_device());
    words.push_back(dtype << 32 | device << 16 | aligned << 1 | requires_grad);  // -1 is the CPU
    words.append(tensor.sizes().begin(), tensor.sizes().end());
    words.append(tensor.strides().begin(), tensor.strides().end());
    tensors.push_back(tensor);
    tracked |= requires_grad;
    return true;
  }

  // Only exact types, since a subclass may act otherwise. 1, 1.0 and True all differ.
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

  // A tuple of arguments, and a dict of further ones or null.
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
  static constexpr uintptr_t kAlignment = 16;  // ALIGNMENT in stn/backends/_program.py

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

// What has been learned, by signature. Autograd's threads use it without the GIL. Dropping a value
// may wait for the GIL, so that never happens under the lock.
template <class Value>
class Table {
 public:
  using Pointer = std::shared_ptr<const Value>;

  // Never destroyed, since Python may be gone by then.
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
    if (entries_.size() >= kMostEntries) dropped.swap(entries_);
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
  static constexpr size_t kMostEntries = 4096;

  // A forked child, such as a DataLoader's worker, must not inherit a held lock.
  Table() {
    const auto unlock = [] { get().mutex_.unlock(); };
    pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
  }

  std::mutex mutex_;
  Entries entries_;
};

}  // namespace stn
