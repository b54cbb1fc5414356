#include <torch_npu/csrc/inductor/aoti_runner/model_container_runner_npu.h>

#include "python/objects.h"

namespace anynpu::python {
namespace {

using Runner = torch::inductor::AOTIModelContainerRunnerNpu;
using TensorMap = std::unordered_map<std::string, at::Tensor>;

// `Stream.npu_stream` is an integer, and PyTorch's own runners take a capsule.
void* stream_pointer(const py::object& handle) {
  if (py::isinstance<py::int_>(handle)) {
    void* pointer = PyLong_AsVoidPtr(handle.ptr());
    if (PyErr_Occurred()) throw py::error_already_set();
    return pointer;
  }
  TORCH_CHECK_TYPE(handle.is_none() || py::isinstance<py::capsule>(handle),
                   "stream_handle must be a Stream.npu_stream, but got ",
                   Py_TYPE(handle.ptr())->tp_name);
  return handle.cast<void*>();
}

template <class Class>
void bind_update_from_cpu(py::class_<Class>& runner) {
  if constexpr (requires(Class& self, TensorMap map) {
                  self.update_constant_buffer_from_cpu(map, false, false);
                }) {
    runner.def(
        "update_constant_buffer_from_cpu",
        [](Class& self, TensorMap map, bool inactive, bool full) {
          self.update_constant_buffer_from_cpu(map, inactive, full);
        },
        py::arg("tensor_map"), py::arg("use_inactive"), py::arg("validate_full_updates"));
  }
}

}  // namespace

void bind_packages(py::module_& module) {
  py::class_<Runner> runner(module, "AOTIModelContainerRunnerNpu");
  runner
      .def(py::init<const std::string&, size_t, const std::string&, const std::string&, bool>(),
           py::arg("model_so_path"), py::arg("num_models"), py::arg("device_str") = "npu",
           py::arg("cubin_dir") = "", py::arg("run_single_threaded") = false)
      .def(
          "run",
          [](Runner& self, std::vector<at::Tensor> inputs, const py::object& stream) {
            return self.boxed_run(std::move(inputs), stream_pointer(stream));
          },
          py::arg("inputs"), py::arg("stream_handle") = py::none())
      .def(
          "run_with_npu_stream",
          [](Runner& self, const std::vector<at::Tensor>& inputs, c10::Stream stream) {
            return self.run_with_npu_stream(inputs, c10_npu::NPUStream(stream));
          },
          py::arg("inputs"), py::arg("stream"))
      .def(
          "run_const_fold",
          [](Runner& self, bool inactive, const py::object& stream) {
            self.run_const_fold(inactive, AOTInductorStreamHandle(stream_pointer(stream)));
          },
          py::arg("use_inactive"), py::arg("stream_handle") = py::none())
      .def(
          "update_constant_buffer",
          [](Runner& self, TensorMap map, bool inactive, bool full, bool user_managed) {
            self.update_constant_buffer(map, inactive, full, user_managed);
          },
          py::arg("tensor_map"), py::arg("use_inactive"), py::arg("validate_full_updates"),
          py::arg("user_managed") = false)
      .def("update_constant_buffer_from_blob", &Runner::update_constant_buffer_from_blob,
           py::arg("weights_path"))
      .def("extract_constants_map", &Runner::extract_constants_map, py::arg("use_inactive"))
      .def("swap_constant_buffer", &Runner::swap_constant_buffer)
      .def("free_inactive_constant_buffer", &Runner::free_inactive_constant_buffer)
      .def("get_call_spec", &Runner::get_call_spec)
      .def("get_constant_names_to_original_fqns", &Runner::getConstantNamesToOriginalFQNs)
      .def("get_constant_names_to_dtypes", &Runner::getConstantNamesToDtypes);
  bind_update_from_cpu(runner);
}

}  // namespace anynpu::python
