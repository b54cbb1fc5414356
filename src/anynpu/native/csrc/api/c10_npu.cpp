#include <torch_npu/csrc/core/npu/NPUStream.h>

#include "device/streams.h"

namespace c10_npu {

c10::DeviceIndex device_count() noexcept {
  return anynpu::device_count();
}

c10::DeviceIndex current_device() {
  return anynpu::current_device();
}

void set_device(c10::DeviceIndex device_index) {
  anynpu::set_device(device_index);
}

void device_synchronize() {
  anynpu::synchronize_device(-1);
}

aclrtStream NPUStream::stream(bool) const {
  return &anynpu::stream_of(stream_);
}

NPUStream getCurrentNPUStream(c10::DeviceIndex device_index) {
  return NPUStream(anynpu::current_stream(device_index).unwrap());
}

NPUStream getDefaultNPUStream(c10::DeviceIndex device_index) {
  return NPUStream(anynpu::default_stream(device_index).unwrap());
}

NPUStream getNPUStreamFromPool(c10::DeviceIndex device_index) {
  return NPUStream(anynpu::pooled_stream(device_index, /*priority=*/0).unwrap());
}

void setCurrentNPUStream(NPUStream stream) {
  anynpu::set_current_stream(anynpu::stream_of(stream));
}

NPUStream getNPUStreamFromManagedAclrtStream(aclrtStream stream, c10::DeviceIndex device_index) {
  return NPUStream(anynpu::stream_with_handle(device_index, stream).unwrap());
}

}  // namespace c10_npu
