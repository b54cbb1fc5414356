// Guards for a model's library, which may use the C interface but no ATen or c10 type.
// They can be moved but not copied, and throw std::runtime_error if a call fails.
#pragma once

#include <torch_npu/csrc/inductor/aoti_runtime/utils.h>

typedef void* aclrtStream;

namespace torch::aot_inductor {

inline void delete_npu_guard(void* guard) {
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_delete_npu_guard(static_cast<NPUGuardHandle>(guard)));
}

inline void delete_npu_stream_guard(void* guard) {
  AOTI_TORCH_ERROR_CODE_CHECK(
      aoti_torch_delete_npu_stream_guard(static_cast<NPUStreamGuardHandle>(guard)));
}

class AOTINpuGuard {
 public:
  explicit AOTINpuGuard(int32_t device_index) {
    NPUGuardHandle guard = nullptr;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_create_npu_guard(device_index, &guard));
    guard_.reset(guard);
  }

  void set_index(int32_t device_index) {
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_npu_guard_set_index(guard_.get(), device_index));
  }

 private:
  std::unique_ptr<NPUGuardOpaque, DeleterFnPtr> guard_{nullptr, delete_npu_guard};
};

class AOTINpuStreamGuard {
 public:
  AOTINpuStreamGuard(aclrtStream stream, int32_t device_index) {
    NPUStreamGuardHandle guard = nullptr;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_create_npu_stream_guard(stream, device_index, &guard));
    guard_.reset(guard);
  }

 private:
  std::unique_ptr<NPUStreamGuardOpaque, DeleterFnPtr> guard_{nullptr, delete_npu_stream_guard};
};

}  // namespace torch::aot_inductor
