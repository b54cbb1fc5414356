#pragma once

#include <string>

#include "export.h"

namespace anynpu {

struct Configuration {
  std::string engine;  // "cpu" or "cuda"
  int device_count;
  int hardware_count;
  double stall_timeout_seconds;

  bool operator==(const Configuration&) const = default;
};

// Makes npu PyTorch's PrivateUse1 backend. Touches no hardware. A second call, by a Python that the
// program has started, must agree with the first.
ANYNPU_API void register_backend(const Configuration& configuration);

}  // namespace anynpu
