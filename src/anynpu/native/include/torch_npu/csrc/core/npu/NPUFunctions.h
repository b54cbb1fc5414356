// The npu devices. Wherever a function takes an index, -1 is the calling thread's current device.
#pragma once

#include <c10/core/Device.h>
#include <torch_npu/csrc/core/npu/NPUMacros.h>

namespace c10_npu {

C10_NPU_API c10::DeviceIndex device_count() noexcept;
C10_NPU_API c10::DeviceIndex current_device();
C10_NPU_API void set_device(c10::DeviceIndex device_index);
// Waits for every stream of the current device.
C10_NPU_API void device_synchronize();

}  // namespace c10_npu
