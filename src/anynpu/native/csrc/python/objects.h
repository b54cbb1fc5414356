// Python objects that C++ keeps and calls on any thread.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace anynpu::python {

namespace py = pybind11;

// May be dropped without the GIL.
inline std::shared_ptr<py::object> shared(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            if (!Py_IsInitialized()) return;
            py::gil_scoped_acquire gil;
            delete held;
          }};
}

void bind_graphs(py::module_& module);
void bind_packages(py::module_& module);
void bind_pending_calls(py::module_& module);
// Runs the pending calls that the interpreter had no room for. Any thread may call it.
void deliver_overdue_calls();

}  // namespace anynpu::python
