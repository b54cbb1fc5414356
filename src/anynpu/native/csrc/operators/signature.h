#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace anynpu {

// What forwarding needs to know about an operator, read from its schema once.
struct Signature {
  explicit Signature(const c10::OperatorHandle& op);

  struct Argument {
    bool written = false;
    // A card takes it from the host, like the indices of `index`.
    bool may_be_on_host = false;
  };

  std::vector<Argument> arguments;
  // For each result, the position of the argument that it is, or -1 for a new value.
  std::vector<int> returned_arguments;
  int device = -1;
  int generator = -1;
  // It takes no generator but draws from the default one, unless argument `dropout` is 0.
  bool draws_by_default = false;
  int dropout = -1;
  // It returns what is in a tensor to the host.
  bool reads_back = false;
  // Each element of its lists may be on a device of its own.
  bool is_foreach = false;
  // Its kernel keeps what the backward pass needs only if its first argument requires a gradient.
  bool looks_at_requires_grad = false;
};

bool returns_view(const c10::FunctionSchema& schema);
bool takes_device(const c10::FunctionSchema& schema);

// The first test is the only one that is inlined, and most arguments fail it.
inline bool is_list_of_tensors(const c10::IValue& value) {
  return value.isList() && (value.isTensorList() || value.isOptionalTensorList());
}

// Calls `visit` on each tensor in `value`.
template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    visit(value.toTensor());
  } else if (is_list_of_tensors(value)) {
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isTensor()) visit(item.toTensor());
    }
  }
}

// Replaces each tensor in `value` with `change(tensor)`. A list is copied: it is the caller's.
template <class Change>
void replace_tensors(c10::IValue& value, Change&& change) {
  if (value.isTensor()) {
    value = change(std::move(value).toTensor());
  } else if (is_list_of_tensors(value)) {
    c10::impl::GenericList changed(value.toList().elementType());
    changed.reserve(value.toListRef().size());
    for (const c10::IValue& item : value.toListRef()) {
      changed.push_back(item.isTensor() ? c10::IValue(change(at::Tensor(item.toTensor()))) : item);
    }
    value = std::move(changed);
  }
}

// Replaces the tensors in `values`, in order.
inline void fill_tensors(c10::Stack& values, std::vector<at::Tensor> tensors) {
  auto next = tensors.begin();
  for (c10::IValue& value : values) {
    replace_tensors(value, [&](const at::Tensor&) { return std::move(*next++); });
  }
}

}  // namespace anynpu
