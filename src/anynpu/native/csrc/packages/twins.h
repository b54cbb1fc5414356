// The twins of compiler/twins.py, for a process that may have no Python.
#pragma once

#include <anynpu/package/abi.h>

#include <string>

namespace anynpu::packages {

// Throws if the process lacks an operator that the model calls.
void define_twins(const AnynpuModel& model);

// Why the thread's last twin failed, once. The model sees only a status.
std::string take_twin_failure();

std::string message_of(const std::exception& error);

}  // namespace anynpu::packages
