#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <list>

namespace anynpu {

// A place to register kernels for `key`. It is never destroyed, which would remove them while
// tensors are still in use. It stays reachable, so a program's leak checker does not report it.
inline torch::Library& lasting_library(const char* name_space, c10::DispatchKey key) {
  static auto& libraries = *new std::list<torch::Library>;
  return libraries.emplace_back(torch::Library::IMPL, name_space, key, "anynpu", 0);
}

inline torch::Library& aten_library(c10::DispatchKey key) {
  return lasting_library("aten", key);
}

// For a kernel that is made at run time. It stays registered for good, likewise.
inline void register_kernel(const c10::OperatorHandle& op, c10::DispatchKey key,
                            c10::KernelFunction kernel) {
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;
  registrations.push_back(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "anynpu"));
}

inline void register_fallback(c10::DispatchKey key, torch::CppFunction kernel) {
  lasting_library("_", key).fallback(std::move(kernel));
}

}  // namespace anynpu
