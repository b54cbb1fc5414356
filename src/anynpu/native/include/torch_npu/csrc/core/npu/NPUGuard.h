// PyTorch's guards, narrowed to npu. None can be copied or moved.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>

namespace c10_npu {

// Makes a device current for its lifetime. A call that throws changes nothing.
class NPUGuard {
 public:
  explicit NPUGuard(c10::DeviceIndex device_index)
      : guard_(c10::Device(c10::DeviceType::PrivateUse1, device_index)) {}
  explicit NPUGuard(c10::Device device) : NPUGuard(index_of(device)) {}

  void set_index(c10::DeviceIndex device_index) {
    if (device_index != -1) guard_.set_index(device_index);
  }
  void set_device(c10::Device device) { set_index(index_of(device)); }
  void reset_device(c10::Device device) { set_device(device); }

  c10::Device original_device() const { return guard_.original_device(); }
  c10::Device current_device() const { return guard_.current_device(); }

 private:
  static c10::DeviceIndex index_of(c10::Device device) {
    TORCH_CHECK(device.is_privateuseone(), "NPUGuard expected an npu device, but got ", device);
    return device.index();
  }

  c10::DeviceGuard guard_;
};

// Makes a stream and its device current for its lifetime.
class NPUStreamGuard {
 public:
  explicit NPUStreamGuard(c10::Stream stream) : guard_(NPUStream(stream).unwrap()) {}

  void reset_stream(c10::Stream stream) { guard_.reset_stream(NPUStream(stream).unwrap()); }

  NPUStream original_stream() const { return NPUStream(guard_.original_stream()); }
  NPUStream current_stream() const { return NPUStream(guard_.current_stream()); }
  c10::Device original_device() const { return guard_.original_device(); }
  c10::Device current_device() const { return guard_.current_device(); }

 private:
  c10::StreamGuard guard_;
};

}  // namespace c10_npu
