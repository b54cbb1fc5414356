// The Python face of the core. Only this library links against Python.
#include <torch/csrc/Event.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.h"
#include "device/failures.h"
#include "device/random.h"
#include "device/task.h"
#include "engines/cpu/memory.h"
#include "engines/cpu/plugged.h"
#include "engines/cpu/pool.h"
#include "operators/detours.h"
#include "python/objects.h"

namespace anynpu::python {
namespace {

using at::Tensor;

void without_gil(const std::function<void()>& wait) {
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check()) released.emplace();
  wait();
  deliver_overdue_calls();
}

std::exception_ptr as_python_error(std::exception_ptr failure) {
  try {
    std::rethrow_exception(failure);
  } catch (py::error_already_set& raised) {
    py::gil_scoped_acquire gil;
    raised.restore();
    python_error error;
    error.persist();
    return std::make_exception_ptr(error);
  } catch (...) {
    return failure;
  }
}

const c10::Event& event_of(py::handle event) {
  TORCH_CHECK_TYPE(THPEvent_Check(event.ptr()), "Expected an npu event, but got ",
                   Py_TYPE(event.ptr())->tp_name);
  return reinterpret_cast<THPEvent*>(event.ptr())->event;
}

py::list copy_of(const py::object& sequence) {
  return owned(PySequence_List(sequence.ptr()));
}

// Moves the tensors out of `values`, which keeps everything else and an Ellipsis for each tensor.
Tensors take_tensors(py::list& values) {
  Tensors tensors;
  tensors.reserve(values.size());
  for (size_t i = 0, count = values.size(); i < count; ++i) {
    PyObject* value = PyList_GET_ITEM(values.ptr(), i);
    if (!is_tensor(value)) continue;
    tensors.push_back(THPVariable_Unpack(value));
    values[i] = py::ellipsis();
  }
  return tensors;
}

// The reverse, into a new list.
py::list with_tensors(const py::object& values, Tensors tensors) {
  py::list filled = copy_of(values);
  auto next = tensors.begin();
  for (size_t i = 0, count = filled.size(); i < count; ++i) {
    if (PyList_GET_ITEM(filled.ptr(), i) != Py_Ellipsis) continue;
    filled[i] = py::reinterpret_steal<py::object>(THPVariable_Wrap(std::exchange(*next++, {})));
  }
  return filled;
}

// A Task whose inputs and outputs are lists of any Python values. Positions and output devices
// count only the tensors among them.
struct PythonTask {
  py::object run;
  c10::DeviceIndex device;
  std::vector<size_t> writes;
  std::vector<c10::DeviceIndex> output_devices;
  py::object allocate_outputs;
  Randomness randomness;
  std::string name;
  bool calls_host;

  py::list submit(py::list inputs) const {
    py::list others = copy_of(inputs);
    Task task{device, take_tensors(others), writes, nullptr, output_devices, nullptr, randomness};
    // The caller gives up its references, so that the task can free each input after its last use.
    PyList_SetSlice(inputs.ptr(), 0, inputs.size(), nullptr);

    task.name = name;
    task.calls_host = calls_host;

    auto computed = shared(py::none());
    task.run = PythonRun{shared(run), shared(others), computed};
    py::object promised;
    if (!allocate_outputs.is_none() && current_stream(device).defers()) {
      task.allocate_outputs = [&, tensors = task.inputs]() mutable -> std::optional<Tensors> {
        py::object answer = allocate_outputs(with_tensors(others, std::move(tensors)));
        if (answer.is_none()) return std::nullopt;
        py::list outputs = copy_of(answer);
        promised = outputs;
        return take_tensors(outputs);
      };
    }
    Tensors outputs = anynpu::submit(std::move(task));
    return with_tensors(promised ? promised : *computed, std::move(outputs));
  }
};

// Calls an npu function from inside a task: engine tensors go in and come out.
py::list call_on_npu(const py::object& function, py::list arguments,
                     const std::vector<c10::DeviceIndex>& devices) {
  Tensors tensors = take_tensors(arguments);
  TORCH_CHECK(tensors.size() == devices.size(), "call_on_npu needs a device for each tensor");
  Crossing crossing;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (devices[i] != kOnHost) tensors[i] = crossing.result(std::move(tensors[i]), devices[i]);
  }
  py::list results = copy_of(function(with_tensors(arguments, std::move(tensors))));
  Tensors outputs = take_tensors(results);
  for (Tensor& output : outputs) output = crossing.read(output);
  return with_tensors(results, std::move(outputs));
}

}  // namespace

Tensors PythonRun::operator()(Tensors tensors) const {
  py::gil_scoped_acquire gil;
  py::list outputs = copy_of((*function)(with_tensors(*inputs, std::move(tensors))));
  if (auto waiting = computed.lock()) *waiting = outputs;
  return take_tensors(outputs);
}

PYBIND11_MODULE(_core, module) {
  run_blocking = &without_gil;
  make_repeatable = &as_python_error;
  py::register_local_exception_translator(
      [](std::exception_ptr error) { torch::translate_exception_to_python(error); });

  module.def("register_backend", [](std::string engine, int devices, int hardware, double timeout) {
    register_backend({std::move(engine), devices, hardware, timeout});
  });

  module.def("may_widen", &may_widen);
  module.def("initialize", &initialize);
  module.def("is_initialized", &is_initialized);
  module.def("is_in_bad_fork", &is_in_bad_fork);
  module.def("device_count", &device_count);
  module.def("current_device", &current_device);
  module.def("checked_index", [](int64_t index) { return checked_index(index); });
  module.def("set_device", &set_device);
  module.def("device_id", &device_id);
  module.def("hardware_index", &hardware_index);
  module.def("synchronize", &synchronize_device);
  module.def("default_generator", &default_generator);
  module.def("fault_address",
             [](const std::string& message) { return uintptr_t(fault_address(message)); });
  module.def("fault_slot",
             [](const std::string& message) { return fault_slot(message, placement(-1).device); });

  module.def("current_stream_id", [](c10::DeviceIndex index) { return current_stream(index).id; });
  module.def("set_stream", [](c10::Stream stream) { set_current_stream(stream_of(stream)); });
  module.def("stream_handle", [](c10::Stream stream) { return uintptr_t(&stream_of(stream)); });
  module.def("stream_id_of", [](c10::DeviceIndex index, uintptr_t handle) {
    return stream_with_handle(index, reinterpret_cast<void*>(handle)).id;
  });
  module.def("is_high_priority",
             [](c10::Stream stream) { return stream_of(stream).high_priority; });
  module.def("elapsed_time", [](py::handle start, py::handle end) {
    return event_of(start).elapsedTime(event_of(end));
  });

  module.def("cpu_memory_fraction", &cpu::memory_fraction);
  module.def("set_cpu_memory_fraction", &cpu::set_memory_fraction);
  module.def("cpu_device_memory", &cpu::device_memory);
  module.def("open_cpu_pool",
             [](c10::DeviceIndex npu, uint64_t owner) { cpu::pool_of(npu).open_private(owner); });
  module.def("close_cpu_pool",
             [](c10::DeviceIndex npu, uint64_t owner) { cpu::pool_of(npu).close_private(owner); });
  module.def("open_plugged_cpu_pool", &cpu::plugged::open);
  module.def("close_plugged_cpu_pool", &cpu::plugged::close);
  module.def("plugged_cpu_segments", &cpu::plugged::extents);
  module.def("exchange_cpu_pool", &cpu::exchange_private_pool);
  module.def("cpu_segments", [](c10::DeviceIndex npu) { return cpu::pool_of(npu).extents(); });
  module.def("mark_work_for_profiler", [](bool on) { ProfiledWork::enabled = on; });
  module.def("empty_pinned_cache", [] {
    if (is_initialized()) engine().memory().empty_pinned_cache();
  });

  py::class_<Gate, std::shared_ptr<Gate>>(module, "Gate")
      .def(py::init([](std::string name, bool yields) {
             auto gate = std::make_shared<Gate>(std::move(name));
             if (yields) gate->yields = [] { return true; };
             return gate;
           }),
           py::arg("name"), py::arg("yields") = false)
      .def("open", &Gate::open, py::call_guard<py::gil_scoped_release>())
      .def("hold", [](std::shared_ptr<Gate> gate, c10::Stream stream) {
        stream_of(stream).hold_until(std::move(gate));
      });

  module.attr("ON_HOST") = int(kOnHost);
  py::enum_<Randomness>(module, "Randomness")
      .value("NONE", Randomness::kNone)
      .value("NPU_OPERATORS", Randomness::kNpuOperators)
      .value("ENGINE_DEFAULT", Randomness::kEngineDefault);
  py::class_<PythonTask>(module, "Task")
      .def(py::init<py::object, c10::DeviceIndex, std::vector<size_t>,
                    std::vector<c10::DeviceIndex>, py::object, Randomness, std::string, bool>(),
           py::arg("run"), py::arg("device"), py::arg("writes") = py::tuple(),
           py::arg("output_devices") = py::tuple(), py::arg("allocate_outputs") = py::none(),
           py::arg("randomness") = Randomness::kNone, py::arg("name") = "task",
           py::arg("calls_host") = false)
      .def("submit", &PythonTask::submit);
  bind_arguments(module);
  bind_distributed(module);
  bind_graphs(module);
  bind_memory(module);
  bind_observer(module);
  bind_packages(module);
  bind_pending_calls(module);
  bind_plans(module);
  module.def("call_on_npu", &call_on_npu);
  module.def("engine_alias", [](const Tensor& tensor) { return Crossing().read(tensor); });
}

}  // namespace anynpu::python
