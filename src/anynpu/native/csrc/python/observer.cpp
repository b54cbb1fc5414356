// Passes what the core observes to strict mode's Python.
#include "device/observer.h"

#include "device/task.h"
#include "python/objects.h"

namespace anynpu::python {
namespace {

// The fields of `View` in anynpu/strict/views.py. Tensors would show the check to every mode.
py::object view_of(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_nested() || !tensor.has_storage() || !tensor.numel()) {
    return py::none();
  }
  auto base = reinterpret_cast<uintptr_t>(tensor.storage().data());
  auto as_tuple = [](c10::IntArrayRef values) { return py::tuple(py::cast(values)); };
  return py::make_tuple(tensor.storage(), base, tensor.storage_offset() * tensor.itemsize(),
                        as_tuple(tensor.sizes()), as_tuple(tensor.strides()), tensor.itemsize(),
                        c10::toString(tensor.scalar_type()),
                        is_npu(tensor) ? tensor.device().index() : kOnHost);
}

std::pair<int, int64_t> key_of(const Stream& stream) {
  return {stream.where.npu, stream.id};
}

class PythonObserver final : public Observer {
 public:
  explicit PythonObserver(py::object listener) : listener_(std::move(listener)) {}

  void before(const Task& task, const Stream& stream) override {
    py::gil_scoped_acquire gil;
    listener_.call(stream.recorder() ? "captured" : "before", task.name, key_of(stream),
                   views_of(task.inputs), task.writes, task.shares_host_inputs);
  }
  void after(const std::string& task, const Stream& stream,
             c10::ArrayRef<at::Tensor> outputs) override {
    py::gil_scoped_acquire gil;
    listener_.call(stream.recorder() ? "captured_results" : "after", task, key_of(stream),
                   views_of(outputs));
  }
  void allocated(const void* data, size_t bytes, const Stream& stream) override {
    listener_.call("allocated", uintptr_t(data), bytes, key_of(stream));
  }
  void stream_recorded(const void* data, const Stream& stream) override {
    listener_.call("stream_recorded", uintptr_t(data), key_of(stream));
  }
  void event_recorded(const void* event, const Stream& stream) override {
    listener_.call("event_recorded", uintptr_t(event), key_of(stream));
  }
  void stream_waited(const void* event, const Stream& stream) override {
    listener_.call("stream_waited", uintptr_t(event), key_of(stream));
  }
  void event_finished(const void* event) override {
    listener_.call("event_finished", uintptr_t(event));
  }
  void stream_finished(const Stream& stream) override {
    listener_.call("stream_finished", key_of(stream));
  }

 private:
  static py::list views_of(c10::ArrayRef<at::Tensor> tensors) {
    py::list views;
    for (const at::Tensor& tensor : tensors) views.append(view_of(tensor));
    return views;
  }

  Remote listener_;
};

}  // namespace

void bind_observer(py::module_& module) {
  // A thread may still be inside the last observer, so none is ever freed.
  module.def("set_observer", [](py::object listener) {
    Stream::observe(listener.is_none() ? nullptr : new PythonObserver(std::move(listener)));
  });
}

}  // namespace anynpu::python
