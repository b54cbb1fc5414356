// Python objects that C++ keeps and calls on any thread.
#pragma once

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <span>

namespace anynpu::python {

namespace py = pybind11;

// Takes a new reference from Python's C API, which returns null if it has raised.
inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// `THPVariable_Check` is slow to say no, since it goes on to ask the object for its `__class__`.
inline bool is_tensor(py::handle value) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

// Of a list or a tuple.
inline std::span<PyObject*> items_of(py::handle sequence) {
  return {PySequence_Fast_ITEMS(sequence.ptr()), size_t(Py_SIZE(sequence.ptr()))};
}

// For a tuple that is new.
inline void fill_in(const py::tuple& tuple, size_t position, py::object item) {
  PyTuple_SET_ITEM(tuple.ptr(), position, item.release().ptr());
}

// May be dropped without the GIL.
inline std::shared_ptr<py::object> shared(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            if (!Py_IsInitialized()) return;
            py::gil_scoped_acquire gil;
            delete held;
          }};
}

// The `run` of a Task that was made in Python.
struct PythonRun {
  std::shared_ptr<py::object> function;
  std::shared_ptr<py::object> inputs;  // a list, with an Ellipsis for each tensor
  std::weak_ptr<py::object> computed;  // gets the outputs, if the caller still waits

  std::vector<at::Tensor> operator()(std::vector<at::Tensor> tensors) const;
};

// Calls a method of a Python object from any thread.
class Remote {
 public:
  explicit Remote(py::object object) : object_(shared(std::move(object))) {}

  template <class Result = void, class... Arguments>
  Result call(const char* method, Arguments&&... arguments) const {
    py::gil_scoped_acquire gil;
    py::object result = object_->attr(method)(std::forward<Arguments>(arguments)...);
    if constexpr (std::is_same_v<Result, Remote>) {
      return Remote(std::move(result));
    } else if constexpr (!std::is_void_v<Result>) {
      return result.cast<Result>();
    }
  }

 private:
  std::shared_ptr<py::object> object_;
};

void bind_arguments(py::module_& module);
void bind_distributed(py::module_& module);
void bind_graphs(py::module_& module);
void bind_memory(py::module_& module);
void bind_observer(py::module_& module);
void bind_rewrites(py::module_& module);
void bind_packages(py::module_& module);
void bind_pending_calls(py::module_& module);
void bind_plans(py::module_& module);
// Runs the pending calls that the interpreter had no room for. Any thread may call it.
void deliver_overdue_calls();

}  // namespace anynpu::python
