// Reads all the arguments of a call at once. Python would take as long as a small kernel.
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/profiler/orchestration/observer.h>

#include <bit>

#include "device/retag.h"
#include "python/objects.h"

namespace anynpu::python {
namespace {

bool is_watched() {
  constexpr c10::DispatchKeySet kWatchers{c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                          c10::DispatchKey::FuncTorchDynamicLayerBackMode,
                                          c10::DispatchKey::Tracer};
  return at::impl::torch_function_mode_enabled() || c10::impl::TorchDispatchModeTLS::stack_len() ||
         c10::impl::tls_local_dispatch_key_set().included_.has_any(kWatchers) ||
         torch::profiler::impl::profilerEnabled();
}

bool is_any_autocast_enabled() {
  return !c10::impl::tls_local_dispatch_key_set().excluded_.isSupersetOf(c10::default_excluded_set);
}

bool needs_care(const at::Tensor& tensor) {
  return tensor.is_meta() || (tensor.requires_grad() && c10::GradMode::is_enabled()) ||
         tensor._fw_grad(/*level=*/0).defined();
}

py::tuple kinds_of(const py::tuple& args, const py::dict& kwargs) {
  bool is_plain = !is_any_autocast_enabled();
  auto type_of = [&](py::handle value) {
    // A subclass goes to the dispatcher, and its own code might answer these questions.
    if (THPVariable_CheckExact(value.ptr()))
      is_plain &= !needs_care(THPVariable_Unpack(value.ptr()));
    return py::type::handle_of(value);
  };
  auto kind_of = [&](py::handle value) {
    if (!PyList_CheckExact(value.ptr())) return py::reinterpret_borrow<py::object>(type_of(value));
    py::object types = owned(PyFrozenSet_New(nullptr));
    py::handle last;
    for (py::handle item : items_of(value)) {
      py::handle type = type_of(item);
      if (!type.is(last) && PySet_Add(types.ptr(), type.ptr())) throw py::error_already_set();
      last = type;
    }
    return types;
  };

  py::tuple keywords(kwargs.size()), kinds(1 + args.size() + kwargs.size());
  size_t count = 1, named = 0;
  for (py::handle value : args) fill_in(kinds, count++, kind_of(value));
  for (auto [name, value] : kwargs) {
    fill_in(keywords, named++, py::reinterpret_borrow<py::object>(name));
    fill_in(kinds, count++, kind_of(value));
  }
  fill_in(kinds, 0, std::move(keywords));
  return py::make_tuple(is_plain, std::move(kinds));
}

// Values in a form that is quick to hash and compare: bytes, and then the objects that have none.
class Key {
 public:
  void add_length(size_t length) { add_words({kLength, int64_t(length)}); }

  void add_tensor(const at::Tensor& tensor, uintptr_t address) {
    c10::Device device = tensor.device();
    add_words({kTensor, int64_t(address), int64_t(device.type()), device.index(),
               int64_t(tensor.scalar_type()), tensor.is_neg(), tensor.is_conj(), tensor.dim()});
    add_words(tensor.sizes());
    add_words(tensor.strides());
  }

  void add_other(py::handle value) {
    if (PyFloat_CheckExact(value.ptr())) {
      return add_words({kFloat, std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value.ptr()))});
    }
    if (PyLong_CheckExact(value.ptr())) {
      int overflow = 0;
      int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
      if (!overflow) return add_words({kInteger, number});
    }
    add_words({kObject});
    objects_.push_back(py::reinterpret_borrow<py::object>(value));
  }

  py::tuple finish() {
    py::tuple key(1 + objects_.size());
    fill_in(key, 0, py::bytes(bytes_.data(), bytes_.size()));
    for (size_t i = 0; i < objects_.size(); ++i) fill_in(key, 1 + i, std::move(objects_[i]));
    return key;
  }

 private:
  enum Tag : int64_t { kLength, kTensor, kFloat, kInteger, kObject };

  // Seven bits to a byte. Most words are small, and hashing takes time for each byte.
  void add_words(c10::IntArrayRef words) {
    for (uint64_t word : words) {
      for (; word >= 0x80; word >>= 7) bytes_.push_back(char(word | 0x80));
      bytes_.push_back(char(word));
    }
  }

  c10::SmallVector<char, 512> bytes_;
  c10::SmallVector<py::object, 16> objects_;
};

bool is_sequence(py::handle value) {
  return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr());
}

py::tuple signature_of(const py::object& values) {
  // Triton compiles a kernel for whether each pointer is a multiple of this.
  constexpr uintptr_t kAlignment = 16;
  Key key;
  auto add = [&](py::handle value) {
    if (is_sequence(value)) {
      key.add_length(items_of(value).size());
    } else if (is_tensor(value)) {
      const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
      key.add_tensor(tensor, uintptr_t(tensor.const_data_ptr()) % kAlignment);
    } else {
      key.add_other(value);
    }
  };
  if (PyDict_Check(values.ptr())) {
    for (auto [name, value] : py::dict(values)) {
      key.add_other(name);
      add(value);
    }
  } else {
    for (py::handle value : values) add(value);
  }
  return key.finish();
}

void add_binding(Key& key, py::handle value) {
  if (is_sequence(value)) {
    key.add_length(items_of(value).size());
    for (py::handle item : items_of(value)) add_binding(key, item);
    return;
  }
  if (PyDict_Check(value.ptr())) {
    key.add_length(py::len(value));
    for (auto [name, item] : value.cast<py::dict>()) {
      key.add_other(name);
      add_binding(key, item);
    }
    return;
  }
  if (!is_tensor(value)) return key.add_other(value);
  const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
  if (!is_npu(tensor) || !tensor.has_storage() || tensor.is_nested() || tensor.is_neg()) {
    return key.add_other(py::module_::import("builtins").attr("object")());
  }
  key.add_tensor(tensor, uintptr_t(tensor.const_data_ptr()));
}

py::tuple binding_of(py::handle value) {
  Key key;
  add_binding(key, value);
  return key.finish();
}

}  // namespace

void bind_arguments(py::module_& module) {
  module.def("is_watched", &is_watched);
  module.def("kinds_of", &kinds_of);
  module.def("signature_of", &signature_of);
  module.def("binding_of", &binding_of);
}

}  // namespace anynpu::python
