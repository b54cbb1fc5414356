// The C functions that stored packages call. See Note [Packages].
#include "packages/package.h"
#include "packages/stamp.h"
#include "packages/twins.h"

namespace anynpu::packages {
namespace {

thread_local std::string last_error;

template <class Body>
AOTIRuntimeError status_of(Body&& body) noexcept {
  try {
    body();
    return AOTI_RUNTIME_SUCCESS;
  } catch (const std::exception& error) {
    return anynpu_package_fail(message_of(error).c_str());
  } catch (...) {
    return anynpu_package_fail("An unknown exception");
  }
}

at::Tensor* tensor_at(AtenTensorHandle handle) {
  return reinterpret_cast<at::Tensor*>(handle);
}

}  // namespace

extern "C" {

ANYNPU_API const char* anynpu_package_error() {
  return last_error.c_str();
}

ANYNPU_API AOTIRuntimeError anynpu_package_fail(const char* message) {
  last_error = message;
  return AOTI_RUNTIME_FAILURE;
}

ANYNPU_API AOTIRuntimeError anynpu_package_create(const AnynpuModel* model, size_t runners,
                                                  const char* device, const char* kernel_folder,
                                                  void** container) {
  return status_of([&] {
    TORCH_CHECK(container, "The pointer for the container's handle is null");
    *container = nullptr;
    TORCH_CHECK(runners > 0, "num_models must be positive, but got 0");
    c10::DeviceIndex index = parse_device(device ? device : "");
    check_stamp(model->stamp);
    auto handle = std::make_unique<AnynpuPackage>();
    handle->package =
        std::make_shared<Package>(*model, handle.get(), index, runners, kernel_folder);
    set_device(index);
    *container = handle.release()->package->container();
  });
}

ANYNPU_API AOTIRuntimeError anynpu_package_delete(AnynpuPackage* package) {
  return status_of([&] { delete package; });
}

ANYNPU_API AOTIRuntimeError anynpu_package_run(AnynpuPackage* package, AtenTensorHandle* inputs,
                                               size_t input_count, AtenTensorHandle* outputs,
                                               size_t output_count, AOTIProxyExecutorHandle proxy) {
  return status_of([&] {
    TORCH_CHECK((inputs || !input_count) && (outputs || !output_count),
                "The array of inputs or outputs is null");
    Tensors given(input_count);
    for (size_t i = 0; i < input_count; ++i) {
      std::unique_ptr<at::Tensor> stolen(tensor_at(std::exchange(inputs[i], nullptr)));
      if (stolen) given[i] = std::move(*stolen);
    }
    size_t expected = package->package->output_count();
    TORCH_CHECK(output_count == expected, "The package has ", expected, " outputs, not ",
                output_count);
    for (at::Tensor& result : package->package->run(std::move(given), proxy)) {
      auto* owned = result.defined() ? new at::Tensor(std::move(result)) : nullptr;
      *outputs++ = reinterpret_cast<AtenTensorHandle>(owned);
    }
  });
}

ANYNPU_API AOTIRuntimeError anynpu_package_constants(AnynpuPackage* package, bool inactive,
                                                     const AOTInductorConstantMapEntry** entries,
                                                     size_t* count) {
  return status_of([&] {
    TORCH_CHECK(entries && count, "The pointer for the constants or their count is null");
    auto lent = package->package->lend_constants(inactive);
    *entries = lent.data();
    *count = lent.size();
  });
}

ANYNPU_API AOTIRuntimeError anynpu_package_update(AnynpuPackage* package,
                                                  const AOTInductorConstantMapEntry* entries,
                                                  size_t count, uint32_t options) {
  return status_of([&] {
    NamedTensors values;
    for (size_t i = 0; i < count; ++i) {
      TORCH_CHECK(entries && entries[i].name && entries[i].handle, "Constant ", i, " is null");
      values.emplace_back(entries[i].name, *tensor_at(entries[i].handle));
    }
    package->package->update(values, options);
  });
}

ANYNPU_API AOTIRuntimeError anynpu_package_load_blob(AnynpuPackage* package, const uint8_t* blob) {
  return status_of([&] {
    TORCH_CHECK(blob, "The blob of weights is null");
    package->package->load_blob(blob);
  });
}

ANYNPU_API AOTIRuntimeError anynpu_package_fold(AnynpuPackage* package, bool inactive,
                                                AOTIProxyExecutorHandle proxy) {
  return status_of([&] { package->package->fold(inactive, proxy); });
}

ANYNPU_API AOTIRuntimeError anynpu_package_swap(AnynpuPackage* package) {
  return status_of([&] { package->package->swap(); });
}

ANYNPU_API AOTIRuntimeError anynpu_package_free_inactive(AnynpuPackage* package) {
  return status_of([&] { package->package->free_inactive(); });
}

}  // extern "C"
}  // namespace anynpu::packages
