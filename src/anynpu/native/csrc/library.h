#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace anynpu {

// A place to register aten kernels for `key`. It is never destroyed, which would remove them while
// tensors are still in use.
inline torch::Library& aten_library(c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, "aten", key, "anynpu", 0);
}

// For a kernel that is made at run time. It stays registered for good, likewise.
inline void register_kernel(const c10::OperatorHandle& op, c10::DispatchKey key,
                            c10::KernelFunction kernel) {
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;
  registrations.push_back(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "anynpu"));
}

inline void register_fallback(c10::DispatchKey key, torch::CppFunction kernel) {
  (new torch::Library(torch::Library::IMPL, "_", key, "anynpu", 0))->fallback(std::move(kernel));
}

}  // namespace anynpu
