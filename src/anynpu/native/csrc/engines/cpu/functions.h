// Compiled functions of pointers, such as Inductor's kernels, as a task that needs no Python.
#pragma once

#include <variant>

#include "device/task.h"

namespace anynpu::cpu {

// Which tensor, and how many bytes past its first element.
using Pointer = std::pair<size_t, int64_t>;
// The address of a function of pointers and 64-bit integers, and its arguments.
using FunctionCall = std::pair<uintptr_t, std::vector<std::variant<Pointer, int64_t>>>;

ANYNPU_API void submit_functions(std::string name, std::vector<FunctionCall> calls, Tensors tensors,
                                 std::vector<size_t> writes);

}  // namespace anynpu::cpu
