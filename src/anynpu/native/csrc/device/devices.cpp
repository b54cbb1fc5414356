#include "device/devices.h"

#include <pthread.h>

#include <algorithm>
#include <charconv>
#include <mutex>
#include <numeric>

namespace anynpu {

Engine* detail::active_engine = nullptr;
std::atomic<bool> detail::usable = false;

namespace {

constexpr const char* kVisibleDevices = "ASCEND_RT_VISIBLE_DEVICES";

int configured_count = 0;
int configured_hardware_count = 0;
auto& why_none = *new std::string;
bool forked = false;
auto& ids_in_use = *new std::vector<int>;
auto& placements = *new std::vector<Placement>;
thread_local c10::DeviceIndex current = 0;

// The list ends at the first item that is not a number, names no device or repeats one.
std::vector<int> visible_ids() {
  const char* setting = std::getenv(kVisibleDevices);
  std::vector<int> ids;
  if (!setting) {
    ids.resize(configured_count);
    std::iota(ids.begin(), ids.end(), 0);
    return ids;
  }
  const char* end = setting + std::strlen(setting);
  for (const char* item = setting;;) {
    unsigned id = 0;
    auto [next, error] = std::from_chars(item, end, id);
    if (error != std::errc() || id >= unsigned(configured_count)) break;
    if (std::count(ids.begin(), ids.end(), int(id))) break;
    ids.push_back(id);
    if (*next != ',') break;
    item = next + 1;
  }
  return ids;
}

std::string how_to_get_more() {
  if (configured_count == 0) return why_none;
  const char* visible = std::getenv(kVisibleDevices);
  return c10::str(
      "ANYNPU_DEVICE_COUNT sets the number of devices (now ", configured_count, ")",
      visible ? c10::str(", and ", kVisibleDevices, "='", visible, "' picks from them") : "", ".");
}

}  // namespace

void configure_devices(int logical_count, int hardware_count) {
  TORCH_CHECK(logical_count <= kMaxDevices, "anynpu has at most ", kMaxDevices, " devices");
  configured_count = logical_count;
  configured_hardware_count = hardware_count;
}

void explain_missing_devices(std::string reason) {
  why_none = std::move(reason);
}

c10::DeviceIndex device_count() noexcept {
  return is_initialized() || forked ? placements.size() : visible_ids().size();
}

bool is_initialized() {
  return detail::usable.load(std::memory_order_acquire);
}

bool is_in_bad_fork() {
  return forked;
}

void detail::initialize_or_throw() {
  TORCH_CHECK(!forked,
              "Cannot use npu in a forked subprocess once the parent has used it. To use npu with "
              "multiprocessing, use the 'spawn' start method.");
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  if (is_initialized()) return;

  std::vector<int> ids = visible_ids();
  TORCH_CHECK(!ids.empty(), "No npu device is visible. ", how_to_get_more());
  engine().initialize(ids.size());
  for (int id : ids) {
    placements.push_back(
        {c10::DeviceIndex(placements.size()), engine().device(id % configured_hardware_count)});
  }
  ids_in_use = std::move(ids);
  pthread_atfork(nullptr, nullptr, [] {
    forked = true;
    usable = false;
  });
  usable.store(true, std::memory_order_release);
}

c10::DeviceIndex checked_index(int64_t index) {
  if (index == -1) return current;
  TORCH_CHECK(index >= 0 && index < device_count(), "Invalid device index npu:", index,
              ": it must be below the device count, ", int(device_count()), ". ",
              how_to_get_more());
  return index;
}

Placement placement(c10::DeviceIndex index) {
  initialize();
  return placements[checked_index(index)];
}

int device_id(c10::DeviceIndex index) {
  index = checked_index(index);
  return is_initialized() || forked ? ids_in_use[index] : visible_ids().at(index);
}

int hardware_index(c10::DeviceIndex index) {
  return device_id(index) % configured_hardware_count;
}

bool shares_hardware(c10::DeviceIndex index) {
  c10::Device device = placement(index).device;
  auto same = [&](const Placement& other) { return other.device == device; };
  return std::count_if(placements.begin(), placements.end(), same) > 1;
}

c10::DeviceIndex current_device() {
  return current;
}

void set_device(c10::DeviceIndex index) {
  current = checked_index(index);
}

void restore_device(c10::DeviceIndex index) noexcept {
  if (index >= 0) current = index;
}

}  // namespace anynpu
