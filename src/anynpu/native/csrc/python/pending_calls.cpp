// Calls for the main thread. The interpreter's own queue is short, so it holds one entry that
// empties ours. The GIL guards everything here.
#include <deque>

#include "python/objects.h"

namespace anynpu::python {
namespace {

auto& calls = *new std::deque<py::object>;
unsigned long main_thread = 0;
bool scheduled = false;
bool delivering = false;
std::atomic<bool> overdue = false;

void deliver() {
  // A call that synchronizes must not let later ones overtake it.
  if (std::exchange(delivering, true)) return;
  overdue = false;
  while (!calls.empty()) {
    py::object call = std::move(calls.front());
    calls.pop_front();
    if (!py::reinterpret_steal<py::object>(PyObject_CallNoArgs(call.ptr()))) {
      PyErr_WriteUnraisable(call.ptr());
    }
  }
  delivering = false;
}

bool schedule() {
  auto entry = [](void*) {
    scheduled = false;
    deliver();
    return 0;
  };
  if (!scheduled && !calls.empty()) scheduled = Py_AddPendingCall(entry, nullptr) == 0;
  overdue = !scheduled && !calls.empty();
  return !overdue;
}

}  // namespace

void deliver_overdue_calls() {
  if (!overdue || PyThread_get_thread_ident() != main_thread) return;
  py::gil_scoped_acquire gil;
  deliver();
}

void bind_pending_calls(py::module_& module) {
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<uint64_t>();
  module.def("call_on_main_thread", [](py::object call) {
    calls.push_back(std::move(call));
    return schedule();
  });
  module.def("schedule_main_thread_calls", &schedule);
}

}  // namespace anynpu::python
