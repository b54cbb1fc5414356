// The entry points of a package that take the place of PyTorch's: those with a device, a stream or
// a tensor. It has those of every supported PyTorch, so that a later one finds what it looks for.
// See Note [Packages].
#pragma once

#include <anynpu/package/model.h>

namespace anynpu_package {
namespace {

using Handle = AOTInductorModelContainerHandle;
using Entry = AOTInductorConstantMapEntry;
using ConstantMap = std::unordered_map<std::string, AtenTensorHandle>;

template <class Body>
AOTIRuntimeError with_container(Handle handle, Body&& body) noexcept {
  if (!handle) return anynpu_package_fail("The handle of the model's container is null");
  AOTIRuntimeError status = AOTI_RUNTIME_FAILURE;
  const char* message = message_of([&] { status = body(Container::at(handle)); });
  return message ? anynpu_package_fail(message) : status;
}

template <class Body>
AOTIRuntimeError on_device(Handle handle, Body&& body) noexcept {
  return with_container(handle, [&](Container& container) {
    DeviceGuard guard(container.npu_index);
    return body(container.package);
  });
}

// A null stream is the current one of the model's device.
template <class Body>
AOTIRuntimeError on_stream(Handle handle, Stream stream, Body&& body) noexcept {
  return with_container(handle, [&](Container& container) {
    if (!stream) AOTI_TORCH_ERROR_CODE_CHECK(get_current_stream(container.npu_index, &stream));
    std::optional<StreamGuard> guard;
    if (message_of([&] { guard.emplace(stream, container.npu_index); })) {
      char message[100];
      std::snprintf(message, sizeof(message),
                    "%p is not the handle of a stream of npu:%d, where the package is", stream,
                    container.npu_index);
      return anynpu_package_fail(message);
    }
    return body(container.package);
  });
}

uint32_t options(bool inactive, bool full, uint32_t others = 0) {
  return (inactive ? kAnynpuInactive : 0u) | (full ? kAnynpuFullUpdate : 0u) | others;
}

AOTIRuntimeError update_from(Handle handle, const Entry* entries, size_t count, uint32_t options) {
  return on_device(handle, [&](AnynpuPackage* package) {
    return anynpu_package_update(package, entries, count, options);
  });
}

AOTIRuntimeError update_from(Handle handle, AOTInductorConstantMapHandle map, uint32_t options) {
  return on_device(handle, [&](AnynpuPackage* package) {
    if (!map) return anynpu_package_fail("The map of constants is null");
    std::vector<Entry> entries;
    for (auto& [name, tensor] : *reinterpret_cast<const ConstantMap*>(map)) {
      entries.push_back({name.c_str(), tensor});
    }
    return anynpu_package_update(package, entries.data(), entries.size(), options);
  });
}

constexpr const char* kNeedsContainer =
    "An npu model needs a container: use AOTInductorModelContainerCreateWithDevice";

}  // namespace

extern "C" {

AOTI_API AOTIRuntimeError AOTInductorGetLastError(const char** message) {
  if (!message) return AOTI_RUNTIME_FAILURE;
  *message = anynpu_package_error();
  return AOTI_RUNTIME_SUCCESS;
}

AOTI_API AOTIRuntimeError AOTInductorModelContainerCreateWithDevice(Handle* handle, size_t runners,
                                                                    const char* device,
                                                                    const char* kernel_folder) {
  return anynpu_package_create(AnynpuGetModel(), runners, device, kernel_folder,
                               reinterpret_cast<void**>(handle));
}

AOTI_API AOTIRuntimeError AOTInductorModelContainerDelete(Handle handle) {
  return handle ? anynpu_package_delete(package_of(handle)) : AOTI_RUNTIME_SUCCESS;
}

AOTI_API AOTIRuntimeError AOTInductorModelContainerCreateWithExternalConstants(
    Handle* handle, size_t runners, const char* device, const char* kernel_folder,
    const Entry* entries, size_t count) {
  auto status = AOTInductorModelContainerCreateWithDevice(handle, runners, device, kernel_folder);
  if (status != AOTI_RUNTIME_SUCCESS) return status;
  status = update_from(*handle, entries, count, kAnynpuUserManaged);
  if (status != AOTI_RUNTIME_SUCCESS) AOTInductorModelContainerDelete(std::exchange(*handle, {}));
  return status;
}

AOTI_API AOTIRuntimeError AOTInductorModelContainerRun(
    Handle handle, AtenTensorHandle* inputs, size_t input_count, AtenTensorHandle* outputs,
    size_t output_count, AOTInductorStreamHandle stream, AOTIProxyExecutorHandle proxy) {
  AOTIRuntimeError status = on_stream(handle, stream, [&](AnynpuPackage* package) {
    return anynpu_package_run(package, inputs, input_count, outputs, output_count, proxy);
  });
  // They are consumed even if the stream was refused.
  for (size_t i = 0; inputs && i < input_count; ++i) {
    if (inputs[i]) aoti_torch_delete_tensor_object(std::exchange(inputs[i], {}));
  }
  return status;
}

// A queued run may start on any thread, so there is no way without the lock.
AOTI_API AOTIRuntimeError AOTInductorModelContainerRunSingleThreaded(
    Handle handle, AtenTensorHandle* inputs, size_t input_count, AtenTensorHandle* outputs,
    size_t output_count, AOTInductorStreamHandle stream, AOTIProxyExecutorHandle proxy) {
  return AOTInductorModelContainerRun(handle, inputs, input_count, outputs, output_count, stream,
                                      proxy);
}

AOTI_API AOTIRuntimeError AOTInductorModelContainerRunConstantFolding(
    Handle handle, bool inactive, AOTInductorStreamHandle stream, AOTIProxyExecutorHandle proxy) {
  return on_stream(handle, stream, [&](AnynpuPackage* package) {
    return anynpu_package_fold(package, inactive, proxy);
  });
}

AOTI_API AOTIRuntimeError AOTInductorModelContainerExtractConstantsMapEntries(Handle handle,
                                                                              const Entry** entries,
                                                                              size_t* count,
                                                                              bool inactive) {
  return on_device(handle, [&](AnynpuPackage* package) {
    return anynpu_package_constants(package, inactive, entries, count);
  });
}

AOTI_API AOTIRuntimeError AOTInductorModelContainerExtractConstantsMap(
    Handle handle, AOTInductorConstantMapHandle map, bool inactive) {
  return on_device(handle, [&](AnynpuPackage* package) {
    if (!map) return anynpu_package_fail("The map of constants is null");
    const Entry* entries = nullptr;
    size_t count = 0;
    AOTIRuntimeError status = anynpu_package_constants(package, inactive, &entries, &count);
    for (size_t i = 0; i < count; ++i) {
      reinterpret_cast<ConstantMap*>(map)->emplace(entries[i].name, entries[i].handle);
    }
    return status;
  });
}

AOTI_API AOTIRuntimeError AOTInductorModelContainerUpdateConstantBuffer(
    Handle handle, AOTInductorConstantMapHandle map, bool inactive, bool full) {
  return update_from(handle, map, options(inactive, full));
}

AOTI_API AOTIRuntimeError AOTInductorModelContainerUpdateConstantBufferPairs(
    Handle handle, const Entry* entries, size_t count, bool inactive, bool full) {
  return update_from(handle, entries, count, options(inactive, full));
}

AOTI_API AOTIRuntimeError AOTInductorModelContainerUpdateUserManagedConstantBuffer(
    Handle handle, AOTInductorConstantMapHandle map, bool inactive, bool full) {
  return update_from(handle, map, options(inactive, full, kAnynpuUserManaged));
}

AOTI_API AOTIRuntimeError AOTInductorModelContainerUpdateUserManagedConstantBufferPairs(
    Handle handle, const Entry* entries, size_t count, bool inactive, bool full) {
  return update_from(handle, entries, count, options(inactive, full, kAnynpuUserManaged));
}

AOTI_API AOTIRuntimeError AOTInductorModelContainerUpdateConstantBufferFromCpu(
    Handle handle, AOTInductorConstantMapHandle map, bool inactive, bool full) {
  return update_from(handle, map, options(inactive, full, kAnynpuFromHost));
}

AOTI_API AOTIRuntimeError AOTInductorModelContainerUpdateConstantBufferFromCpuPairs(
    Handle handle, const Entry* entries, size_t count, bool inactive, bool full) {
  return update_from(handle, entries, count, options(inactive, full, kAnynpuFromHost));
}

AOTI_API AOTIRuntimeError AOTInductorModelUpdateConstantsFromBlob(Handle handle,
                                                                  const uint8_t* blob) {
  return on_device(handle,
                   [&](AnynpuPackage* package) { return anynpu_package_load_blob(package, blob); });
}

AOTI_API AOTIRuntimeError AOTInductorModelContainerSwapConstantBuffer(Handle handle) {
  return on_device(handle, &anynpu_package_swap);
}

AOTI_API AOTIRuntimeError AOTInductorModelContainerFreeInactiveConstantBuffer(Handle handle) {
  return on_device(handle, &anynpu_package_free_inactive);
}

// PyTorch's are for the CPU alone, and know no stream.
AOTI_API AOTIRuntimeError AOTInductorModelCreate(AOTInductorModelHandle*,
                                                 AOTInductorConstantMapHandle) {
  return anynpu_package_fail(kNeedsContainer);
}

AOTI_API AOTIRuntimeError AOTInductorModelCreateV2(AOTInductorModelHandle*, const Entry*, size_t) {
  return anynpu_package_fail(kNeedsContainer);
}

}  // extern "C"
}  // namespace anynpu_package
