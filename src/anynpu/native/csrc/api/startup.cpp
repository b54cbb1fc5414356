// Note [Start-up]
// Where Python is running when this library is loaded, `import torch_npu` registers the backend.
// Anywhere else the library does so itself, from the same settings: PyTorch has no hook that could
// put it off until the first operator. It links libtorch.so, so the engines' kernels are registered
// by then, and this unit is linked last, so the core's own statics are ready.
#include <ATen/detail/CUDAHooksInterface.h>
#include <dlfcn.h>
#include <torch_npu/torch_npu.h>

#include <charconv>
#include <cstdio>

#include "backend.h"
#include "device/memory.h"

namespace anynpu {
namespace {

// settings.py has the same two.
constexpr double kDefaultStallTimeout = 60;
constexpr int kMaxStallTimeout = 1'000'000;

std::string setting(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value && *value ? value : otherwise;
}

template <class Number>
Number positive_setting(const char* name, Number otherwise, int most) {
  std::string text = setting(name);
  if (text.empty()) return otherwise;
  Number value = 0;
  const char* end = text.data() + text.size();
  TORCH_CHECK(std::from_chars(text.data(), end, value).ptr == end && value > 0 && value <= most,
              name, "='", text, "': it must be ",
              std::is_integral_v<Number> ? "a whole number" : "a number", " above 0 and at most ",
              most, ".");
  return value;
}

Configuration read_settings(const std::string& choice) {
  TORCH_CHECK(choice == "auto" || choice == "cpu" || choice == "cuda", "ANYNPU_ENGINE='", choice,
              "': it must be one of auto, cpu, cuda, off.");
  int gpus = choice == "cpu" ? 0 : at::detail::getCUDAHooks().deviceCount();
  TORCH_CHECK(
      gpus > 0 || choice != "cuda",
      "ANYNPU_ENGINE=cuda, but PyTorch finds no usable GPU. Use ANYNPU_ENGINE=cpu or auto.");
  int hardware_count = std::max(gpus, 1);
  return {gpus > 0 ? "cuda" : "cpu",
          positive_setting("ANYNPU_DEVICE_COUNT", hardware_count, kMaxDevices), hardware_count,
          positive_setting("ANYNPU_STALL_TIMEOUT", kDefaultStallTimeout, kMaxStallTimeout)};
}

bool python_is_running() {
  auto* is_initialized = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "Py_IsInitialized"));
  return is_initialized && is_initialized();
}

// Nobody could catch an exception here. A bad setting gives a backend with no devices, whose first
// use throws.
void start() noexcept {
  if (python_is_running()) return explain_missing_devices("Import torch_npu first.");
  std::string choice = setting("ANYNPU_ENGINE", "auto");
  if (choice == "off") return explain_missing_devices("There is none with ANYNPU_ENGINE=off.");
  auto report = [](const c10::Error& error) {
    std::fprintf(stderr, "anynpu: no npu device: %s\n", error.what_without_backtrace());
    explain_missing_devices(error.what_without_backtrace());
  };
  Configuration configuration{"cpu", 0, 1, kDefaultStallTimeout};
  try {
    configuration = read_settings(choice);
  } catch (const c10::Error& error) {
    report(error);
  }
  try {
    register_backend(configuration);
  } catch (const c10::Error& error) {
    report(error);  // another backend has taken PrivateUse1
  }
}

const bool started = (start(), true);

}  // namespace
}  // namespace anynpu

namespace torch_npu {

void init_npu(c10::DeviceIndex device_index) {
  anynpu::set_device(anynpu::placement(device_index).npu);
}

void init_npu(const c10::Device& device) {
  TORCH_CHECK(device.is_privateuseone(), "init_npu expected an npu device, but got ", device);
  init_npu(device.index());
}

void init_npu(const std::string& device) {
  init_npu(c10::Device(device));
}

void finalize_npu() {
  if (!anynpu::is_initialized()) return;
  for (anynpu::Stream* stream : anynpu::streams_made()) stream->synchronize();
  anynpu::npu_allocator().emptyCache();
}

}  // namespace torch_npu
