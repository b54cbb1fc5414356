// The npu streams. They live as long as the process, and are those that Python sees.
#pragma once

#include <c10/core/Stream.h>
#include <c10/util/Exception.h>
#include <torch_npu/csrc/core/npu/NPUFunctions.h>

// Python's `Stream.npu_stream`. It is never null, and is no cudaStream_t: see <anynpu/launch.h>.
typedef void* aclrtStream;

namespace c10_npu {

class C10_NPU_API NPUStream {
 public:
  enum Unchecked { UNCHECKED };

  explicit NPUStream(c10::Stream stream) : stream_(stream) {
    TORCH_CHECK(stream.device_type() == c10::DeviceType::PrivateUse1,
                "Expected an npu stream, but got ", stream);
  }
  explicit NPUStream(Unchecked, c10::Stream stream) : stream_(stream) {}

  // The handle. On a card the argument says whether to empty the task queue; here neither waits.
  aclrtStream stream(bool need_empty) const;
  aclrtStream stream() const { return stream(true); }
  operator aclrtStream() const { return stream(); }

  c10::Stream unwrap() const { return stream_; }
  operator c10::Stream() const { return stream_; }

  c10::Device device() const { return stream_.device(); }
  c10::DeviceType device_type() const { return stream_.device_type(); }
  c10::DeviceIndex device_index() const { return stream_.device_index(); }
  c10::StreamId id() const { return stream_.id(); }

  bool query() const { return stream_.query(); }
  void synchronize() const { stream_.synchronize(); }

  bool operator==(const NPUStream& other) const noexcept { return stream_ == other.stream_; }
  bool operator!=(const NPUStream& other) const noexcept { return stream_ != other.stream_; }

 private:
  c10::Stream stream_;
};

C10_NPU_API NPUStream getCurrentNPUStream(c10::DeviceIndex device_index = -1);
C10_NPU_API NPUStream getDefaultNPUStream(c10::DeviceIndex device_index = -1);
// The next of the device's 32 pooled streams, in turn.
C10_NPU_API NPUStream getNPUStreamFromPool(c10::DeviceIndex device_index = -1);
// Makes `stream` current on its own device. The current device stays as it is.
C10_NPU_API void setCurrentNPUStream(NPUStream stream);

// The stream of that device which has this handle. Here -1 searches every device. Throws if there
// is none, and never reads through the pointer. It is not inline: some extensions define their own.
C10_NPU_API NPUStream getNPUStreamFromManagedAclrtStream(aclrtStream stream,
                                                         c10::DeviceIndex device_index);

inline std::ostream& operator<<(std::ostream& out, const NPUStream& stream) {
  return out << stream.unwrap();
}

}  // namespace c10_npu

template <>
struct std::hash<c10_npu::NPUStream> {
  size_t operator()(c10_npu::NPUStream stream) const noexcept {
    return std::hash<c10::Stream>()(stream.unwrap());
  }
};
