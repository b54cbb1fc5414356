// The npu part of AOTInductor's C interface. No exception crosses it.
//
// A null `ret` pointer is a failure with no side effects. Otherwise the slot is null after a
// failure, unless noted. A device index of -1 is the current device, unless noted.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#ifdef __cplusplus
extern "C" {
#endif

AOTI_TORCH_EXPORT int32_t aoti_torch_device_type_npu(void);

typedef struct NPUGuardOpaque* NPUGuardHandle;

// Makes a device current until the guard is deleted.
AOTI_TORCH_EXPORT AOTITorchError aoti_torch_create_npu_guard(int32_t device_index,
                                                             NPUGuardHandle* ret_guard);
// A failure leaves the current device as it was, and the guard usable.
AOTI_TORCH_EXPORT AOTITorchError aoti_torch_npu_guard_set_index(NPUGuardHandle guard,
                                                                int32_t device_index);
// Null succeeds.
AOTI_TORCH_EXPORT AOTITorchError aoti_torch_delete_npu_guard(NPUGuardHandle guard);

typedef struct NPUStreamGuardOpaque* NPUStreamGuardHandle;

// Makes a stream and its device current until the guard is deleted. `stream` must be the handle of
// a stream of that device, or with -1, of any device.
AOTI_TORCH_EXPORT AOTITorchError aoti_torch_create_npu_stream_guard(
    void* stream, int32_t device_index, NPUStreamGuardHandle* ret_guard);
// Null succeeds.
AOTI_TORCH_EXPORT AOTITorchError aoti_torch_delete_npu_stream_guard(NPUStreamGuardHandle guard);

// The handle is never null. A failure leaves the slot untouched.
AOTI_TORCH_EXPORT AOTITorchError aoti_torch_get_current_npu_stream(int32_t device_index,
                                                                   void** ret_stream);

// Memory of the current device, for use on its current stream. 0 bytes gives null.
AOTI_TORCH_EXPORT AOTITorchError aoti_torch_npu_caching_allocator_raw_alloc(uint64_t nbytes,
                                                                            void** ret_ptr);
// Work that the stream has been given may still use the block. Null succeeds.
AOTI_TORCH_EXPORT AOTITorchError aoti_torch_npu_caching_allocator_raw_delete(void* ptr);

// An npu or CPU tensor over `data`, which it does not own. If `data` is null the tensor gets new,
// uninitialised memory, and the offset is ignored. Free it with aoti_torch_delete_tensor_object.
AOTI_TORCH_EXPORT AOTITorchError aoti_torch_create_tensor_from_blob_npu(
    void* data, int64_t ndim, const int64_t* sizes, const int64_t* strides, int64_t storage_offset,
    int32_t dtype, int32_t device_type, int32_t device_index, AtenTensorHandle* ret_tensor);
// The same, but the mkldnn layout fails. The metadata is ignored.
AOTI_TORCH_EXPORT AOTITorchError aoti_torch_create_tensor_from_blob_npu_v2(
    void* data, int64_t ndim, const int64_t* sizes, const int64_t* strides, int64_t storage_offset,
    int32_t dtype, int32_t device_type, int32_t device_index, AtenTensorHandle* ret_tensor,
    int32_t layout, const uint8_t* opaque_metadata, int64_t opaque_metadata_size);

#ifdef __cplusplus
}
#endif
