// The `cpu` engine's history of allocations, and its pinned memory. On `cuda`, PyTorch has both.
// Also memory that other processes use.
#include "engines/cpu/memory.h"

#include <torch/csrc/profiler/combined_traceback.h>

#include <deque>

#include "python/objects.h"

namespace anynpu::python {
namespace {

// Cheap to take, and safe to drop without the GIL.
using Stack = std::shared_ptr<torch::CapturedTraceback>;

struct History {
  std::mutex mutex;
  size_t capacity = 0;
  std::atomic<bool> has_python_stacks = false, has_cpp_stacks = false;
  // Device, address, bytes (negative for a release), microseconds and stack.
  std::deque<std::tuple<int, uintptr_t, int64_t, int64_t, Stack>> entries;
  std::unordered_map<uintptr_t, Stack> live;
};

History& history = *new History;

void add_to_history(c10::DeviceIndex npu, const void* data, int64_t bytes) {
  // Memory is released under all kinds of locks, so that must not wait for the GIL.
  Stack stack;
  if (history.has_python_stacks && (bytes > 0 || PyGILState_Check())) {
    stack = torch::CapturedTraceback::gather(true, false, history.has_cpp_stacks);
  }
  auto now = std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  std::lock_guard lock(history.mutex);
  bytes > 0 ? void(history.live[uintptr_t(data)] = stack)
            : void(history.live.erase(uintptr_t(data)));
  history.entries.emplace_back(npu, uintptr_t(data), bytes, now, std::move(stack));
  while (history.entries.size() > history.capacity) history.entries.pop_front();
}

// The entries and the live blocks, with a number for each stack, then each stack's frames.
py::tuple read_history() {
  auto [entries, live] = [] {
    std::lock_guard lock(history.mutex);
    return std::pair(history.entries, history.live);
  }();
  std::vector<torch::CapturedTraceback*> stacks;
  auto number = [&](const Stack& stack) {
    if (stack) stacks.push_back(stack.get());
    return stack ? int64_t(stacks.size()) - 1 : -1;
  };
  std::vector<std::array<int64_t, 5>> numbered;
  for (auto& [npu, address, bytes, time, stack] : entries) {
    numbered.push_back({npu, int64_t(address), bytes, time, number(stack)});
  }
  std::unordered_map<uintptr_t, int64_t> origins;
  for (auto& [address, stack] : live) origins[address] = number(stack);
  torch::SymbolizedTracebacks named = torch::symbolize(stacks);
  std::vector<std::tuple<std::string, std::string, uint64_t>> frames;
  for (auto& frame : named.all_frames)
    frames.emplace_back(frame.filename, frame.funcname, frame.lineno);
  return py::make_tuple(numbered, origins, named.tracebacks, frames);
}

void free_sent(void* original) {
  // PyTorch frees what a receiver never released after CUDA has shut down. If another stream has
  // used that memory, the allocator then records an event, and aborts.
  if (!Py_IsInitialized()) return;
  // Each send wraps the last one's pointer, so freeing them recursively could overflow the stack.
  thread_local std::vector<void*>* waiting = nullptr;
  if (waiting) return waiting->push_back(original);
  std::vector<void*> pointers{original};
  waiting = &pointers;
  while (!pointers.empty()) {
    auto* next = static_cast<c10::DataPtr*>(pointers.back());
    pointers.pop_back();
    delete next;
  }
  waiting = nullptr;
}

void prepare_to_send(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  auto* original = new c10::DataPtr;
  *original =
      storage.set_data_ptr({storage.data_ptr().get(), original, free_sent, storage.device()});
}

}  // namespace

void bind_memory(py::module_& module) {
  module.def("prepare_to_send", prepare_to_send);
  module.def("record_cpu_history", [](bool on, size_t capacity, bool python, bool cpp) {
    cpu::Pool::set_tracer(on ? &add_to_history : nullptr);
    std::lock_guard lock(history.mutex);
    history.capacity = capacity;
    history.has_python_stacks = python;
    history.has_cpp_stacks = cpp;
    if (on) return;
    history.entries.clear();
    history.live.clear();
  });
  module.def("cpu_history", &read_history);

  // Current, peak, allocated and freed: of blocks, then of bytes.
  module.def("cpu_pinned_stats", [](bool resets_peak, bool resets_accumulated) {
    std::vector<std::array<int64_t, 4>> all;
    for (auto stat : cpu::pinned_stats(resets_peak, resets_accumulated)) {
      all.push_back({stat.current, stat.peak, stat.allocated, stat.freed});
    }
    return all;
  });
  module.def("set_cpu_pinned", [](uintptr_t start, size_t bytes) {
    cpu::set_pinned(reinterpret_cast<void*>(start), bytes);
  });
}

}  // namespace anynpu::python
