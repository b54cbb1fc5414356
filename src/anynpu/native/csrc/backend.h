#pragma once

#include <string>

#include "export.h"

namespace anynpu {

struct Configuration {
  std::string engine;  // "cpu" or "cuda"
  int device_count;
  int hardware_count;
  double stall_timeout_seconds;
};

// Makes npu PyTorch's PrivateUse1 backend, once per process. Touches no hardware.
ANYNPU_API void register_backend(const Configuration& configuration);

}  // namespace anynpu
