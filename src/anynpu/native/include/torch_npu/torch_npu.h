// For a C++ program. Linking libtorch_npu.so registers the npu device before main() starts.
#pragma once

#include <torch_npu/csrc/core/npu/NPUGuard.h>

#include <string>

namespace torch_npu {

// Makes a device current, and starts the devices now instead of at their first use. Throws if
// there is no such device, and says why.
TORCH_NPU_API void init_npu(c10::DeviceIndex device_index = 0);
TORCH_NPU_API void init_npu(const c10::Device& device);
TORCH_NPU_API void init_npu(const std::string& device);

// Waits for all work, throws what queued work has thrown, and gives cached memory back. The
// devices stay usable, so tensors may outlive the call.
TORCH_NPU_API void finalize_npu();

}  // namespace torch_npu
