// The logical devices: how many there are, where each lives, and which one is current.
#pragma once

#include <c10/core/Device.h>

#include <atomic>

#include "engines/engine.h"

namespace anynpu {

constexpr c10::DeviceType kNpu = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 64;

// Fixes how many logical devices exist before ASCEND_RT_VISIBLE_DEVICES, and on how many of the
// engine's.
void configure_devices(int logical_count, int hardware_count);
// What errors say for as long as no device is configured.
void explain_missing_devices(std::string reason);

// Follows ASCEND_RT_VISIBLE_DEVICES until first use. Touches no hardware.
ANYNPU_API c10::DeviceIndex device_count() noexcept;

ANYNPU_API bool is_initialized();
// Whether this process was forked from one that had used a device.
ANYNPU_API bool is_in_bad_fork();

namespace detail {
extern ANYNPU_API std::atomic<bool> usable;
ANYNPU_API void initialize_or_throw();
}  // namespace detail

// Every use of a device starts here.
inline void initialize() {
  if (C10_UNLIKELY(!detail::usable.load(std::memory_order_acquire))) detail::initialize_or_throw();
}

// Returns `index`, or the current device's for -1. Throws if there is no such device.
ANYNPU_API c10::DeviceIndex checked_index(int64_t index);
ANYNPU_API Placement placement(c10::DeviceIndex index);
// The number by which ASCEND_RT_VISIBLE_DEVICES names a device. Touches no hardware.
ANYNPU_API int device_id(c10::DeviceIndex index);
// Which of the engine's devices a logical device lives on. Touches no hardware.
ANYNPU_API int hardware_index(c10::DeviceIndex index);
// Whether another logical device lives on the same hardware.
bool shares_hardware(c10::DeviceIndex index);

ANYNPU_API c10::DeviceIndex current_device();
ANYNPU_API void set_device(c10::DeviceIndex index);
// For guards, which put back an index that they were given.
void restore_device(c10::DeviceIndex index) noexcept;

}  // namespace anynpu
