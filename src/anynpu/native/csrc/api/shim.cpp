#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <torch_npu/csrc/core/npu/NPUGuard.h>
#include <torch_npu/csrc/inductor/aoti_torch/utils.h>

#include "device/memory.h"

struct NPUGuardOpaque {
  c10_npu::NPUGuard guard;
};

struct NPUStreamGuardOpaque {
  c10_npu::NPUStreamGuard guard;
};

namespace anynpu {
namespace {

// Each release of PyTorch has its own way to tell the cause of a failure.
template <class Body>
AOTITorchError status_of(Body&& body) noexcept {
  AOTI_TORCH_CONVERT_EXCEPTION_TO_ERROR_CODE({ body(); })
}

template <class Pointer, class Make>
AOTITorchError give(const char* function, Pointer* slot, Make&& make) noexcept {
  return status_of([&] {
    TORCH_CHECK(slot, function, ": the pointer for the result is null");
    *slot = nullptr;
    *slot = make();
  });
}

// Owns the memory that callers know by its address alone.
class RawBlocks {
 public:
  static RawBlocks& all() {
    static auto* blocks = new RawBlocks;
    return *blocks;
  }

  void* allocate(uint64_t bytes) {
    if (bytes == 0) return nullptr;
    // An allocator's rounding would wrap round.
    TORCH_CHECK_WITH(OutOfMemoryError, bytes <= uint64_t(1) << 62,
                     "NPU out of memory. Tried to allocate ", bytes, " bytes.");
    auto memory = std::make_shared<c10::DataPtr>(npu_allocator().allocate(bytes));
    Block block{memory, &current_stream(-1)};
    std::lock_guard lock(mutex_);
    blocks_.emplace(memory->get(), std::move(block));
    return memory->get();
  }

  void release(void* address) {
    if (!address) return;
    initialize();
    std::unique_lock lock(mutex_);
    auto found = blocks_.extract(address);
    lock.unlock();
    TORCH_CHECK(found, address, " is not a live block from the npu allocator's raw_alloc");
    // Queued work owns its tensors, but a tensor over this block does not own the block.
    auto& [memory, origin] = found.mapped();
    for (Stream* stream : {origin, &current_stream(origin->where.npu)}) {
      if (stream->is_held()) stream->enqueue([kept = memory] {});
    }
  }

 private:
  struct Block {
    std::shared_ptr<c10::DataPtr> memory;
    Stream* stream;
  };

  std::mutex mutex_;
  std::unordered_map<void*, Block> blocks_;
};

c10::Device blob_device(int32_t type, int32_t index) {
  if (type == int32_t(c10::kCPU)) return c10::kCPU;
  TORCH_CHECK(type == int32_t(kNpu), "A tensor from a blob must be on npu or the CPU, but the ",
              "device type is ", type);
  return {kNpu, placement(checked_index(index)).npu};
}

at::Tensor blob_tensor(void* data, int64_t ndim, const int64_t* sizes_at, const int64_t* strides_at,
                       int64_t offset, int32_t dtype, c10::Device device) {
  TORCH_CHECK(ndim == 0 || (ndim > 0 && sizes_at && strides_at), "A tensor from a blob has ", ndim,
              " dimensions: that must not be negative, and sizes and strides must not be null");
  TORCH_CHECK(dtype >= 0 && dtype < int32_t(c10::ScalarType::Undefined) &&
                  !c10::isQIntType(c10::ScalarType(dtype)),
              "A tensor from a blob has the dtype ", dtype, ", which is unknown or quantized");
  c10::IntArrayRef sizes(sizes_at, ndim), strides(strides_at, ndim);
  auto negative = [](int64_t each) { return each < 0; };
  TORCH_CHECK(std::ranges::none_of(sizes, negative) && std::ranges::none_of(strides, negative) &&
                  (offset >= 0 || !data),
              "A tensor from a blob has sizes ", sizes, ", strides ", strides, " and offset ",
              offset, ", but none may be negative");
  auto options = c10::TensorOptions(device).dtype(c10::ScalarType(dtype));
  if (!data) return at::empty_strided(sizes, strides, options);
  // This throws if the size overflows. for_blob would find out inside a noexcept function.
  at::detail::computeStorageNbytes(sizes, strides, options.dtype().itemsize(), offset);
  return at::for_blob(data, sizes)
      .strides(strides)
      .storage_offset(offset)
      .options(options)
      .target_device(device)
      .make_tensor();
}

}  // namespace
}  // namespace anynpu

using torch::aot_inductor::new_tensor_handle;

// Indices arrive as 32 bits, and each is checked before it becomes an 8-bit DeviceIndex.

int32_t aoti_torch_device_type_npu() {
  return int32_t(anynpu::kNpu);
}

AOTITorchError aoti_torch_create_npu_guard(int32_t device_index, NPUGuardHandle* ret_guard) {
  return anynpu::give(__func__, ret_guard, [&] {
    return new NPUGuardOpaque{c10_npu::NPUGuard(anynpu::checked_index(device_index))};
  });
}

AOTITorchError aoti_torch_npu_guard_set_index(NPUGuardHandle guard, int32_t device_index) {
  return anynpu::status_of([&] {
    TORCH_CHECK(guard, "aoti_torch_npu_guard_set_index: the guard is null");
    guard->guard.set_index(anynpu::checked_index(device_index));
  });
}

AOTITorchError aoti_torch_delete_npu_guard(NPUGuardHandle guard) {
  return anynpu::status_of([&] { delete guard; });
}

AOTITorchError aoti_torch_create_npu_stream_guard(void* stream, int32_t device_index,
                                                  NPUStreamGuardHandle* ret_guard) {
  return anynpu::give(__func__, ret_guard, [&] {
    c10::Stream found = anynpu::stream_with_handle(device_index, stream).unwrap();
    return new NPUStreamGuardOpaque{c10_npu::NPUStreamGuard(found)};
  });
}

AOTITorchError aoti_torch_delete_npu_stream_guard(NPUStreamGuardHandle guard) {
  return anynpu::status_of([&] { delete guard; });
}

AOTITorchError aoti_torch_get_current_npu_stream(int32_t device_index, void** ret_stream) {
  return anynpu::status_of([&] {
    TORCH_CHECK(ret_stream,
                "aoti_torch_get_current_npu_stream: the pointer for the result is null");
    *ret_stream = &anynpu::current_stream(anynpu::checked_index(device_index));
  });
}

AOTITorchError aoti_torch_npu_caching_allocator_raw_alloc(uint64_t nbytes, void** ret_ptr) {
  return anynpu::give(__func__, ret_ptr, [&] { return anynpu::RawBlocks::all().allocate(nbytes); });
}

AOTITorchError aoti_torch_npu_caching_allocator_raw_delete(void* ptr) {
  return anynpu::status_of([&] { anynpu::RawBlocks::all().release(ptr); });
}

AOTITorchError aoti_torch_create_tensor_from_blob_npu(void* data, int64_t ndim,
                                                      const int64_t* sizes, const int64_t* strides,
                                                      int64_t storage_offset, int32_t dtype,
                                                      int32_t device_type, int32_t device_index,
                                                      AtenTensorHandle* ret_tensor) {
  return anynpu::give(__func__, ret_tensor, [&] {
    return new_tensor_handle(anynpu::blob_tensor(data, ndim, sizes, strides, storage_offset, dtype,
                                                 anynpu::blob_device(device_type, device_index)));
  });
}

AOTITorchError aoti_torch_create_tensor_from_blob_npu_v2(
    void* data, int64_t ndim, const int64_t* sizes, const int64_t* strides, int64_t storage_offset,
    int32_t dtype, int32_t device_type, int32_t device_index, AtenTensorHandle* ret_tensor,
    int32_t layout, const uint8_t*, int64_t) {
  return anynpu::give(__func__, ret_tensor, [&] {
    TORCH_CHECK(layout != int32_t(c10::kMkldnn), "npu has no tensors of the mkldnn layout");
    return new_tensor_handle(anynpu::blob_tensor(data, ndim, sizes, strides, storage_offset, dtype,
                                                 anynpu::blob_device(device_type, device_index)));
  });
}
