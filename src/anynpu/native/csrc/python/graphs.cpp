#include <torch/csrc/autograd/python_variable.h>

#include "engines/cuda/graphs.h"
#include "graphs/graph.h"
#include "graphs/lease.h"
#include "graphs/update.h"
#include "python/objects.h"

#if __has_include(<ATen/core/GraphImplInterface.h>)
#include <ATen/core/GraphImplInterface.h>
#endif

namespace anynpu::python {
namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

// What Python supplies, by name. Leaked, since the interpreter goes before static destructors run.
py::dict& hooks() {
  static auto* hooks = new py::dict;
  return *hooks;
}

template <class... Arguments>
Remote make_remote(const char* hook, Arguments... arguments) {
  py::gil_scoped_acquire gil;
  return Remote(hooks()[hook](arguments...));
}

struct PythonCudaGraph final : cuda::TorchGraph, Remote {
  explicit PythonCudaGraph(Remote remote) : Remote(std::move(remote)) {}
  void* end() override { return reinterpret_cast<void*>(call<uintptr_t>("end")); }
  void replay() override { call("replay"); }
};

struct PythonCudaPool final : cuda::TorchPool, Remote {
  explicit PythonCudaPool(c10::DeviceIndex gpu) : Remote(make_remote("cuda_pool", int(gpu))) {}
  std::unique_ptr<cuda::TorchGraph> begin() override {
    return std::make_unique<PythonCudaGraph>(call<Remote>("begin"));
  }
  void divert(bool on) override {
    call(on ? "divert" : "restore");
    if (!on) call("release");
  }
};

#ifdef REGISTER_GRAPH_IMPL
// torch.accelerator.Graph, as an NPUGraph.
struct AcceleratorGraph final : at::GraphImplInterface, Remote {
  AcceleratorGraph() : Remote(make_remote("graph")) {}

  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode mode) override {
    call("capture_begin", pool,
         mode == at::GraphCaptureMode::Relaxed       ? "relaxed"
         : mode == at::GraphCaptureMode::ThreadLocal ? "thread_local"
                                                     : "global");
  }
  void capture_end() override { call("capture_end"); }
  void instantiate() override { pool(); }  // nothing to do, but it needs a capture
  void replay() override { call("replay"); }
  void reset() override { call("reset"); }
  c10::MempoolId_t pool() const override { return call<c10::MempoolId_t>("pool"); }
  void enable_debug_mode() override { call("enable_debug_mode"); }
  void debug_dump(const std::string& path) override { call("debug_dump", path); }
};

void register_accelerator_graph() {
  at::GraphImplRegistry()->Register(
      c10::DeviceTypeName(kNpu, /*lower_case=*/false),
      [](at::GraphImplArgs) { return std::make_unique<AcceleratorGraph>(); });
}
#else
void register_accelerator_graph() {}
#endif

Capture& capture_of(c10::Stream stream, const char* call) {
  Capture* capture = Capture::of(stream_of(stream));
  TORCH_CHECK(capture, call, ": the stream must be capturing an NPU graph.");
  return *capture;
}

Write write_of(const at::Tensor& target, std::string_view bytes) {
  TORCH_CHECK(target.dtype() == at::kInt && bytes.size() <= target.nbytes());
  Write write{Crossing().read(target), std::vector<int32_t>(target.numel())};
  std::memcpy(write.values.data(), bytes.data(), bytes.size());
  return write;
}

void bind_tape(py::module_& module) {
  using Kind = TapeEntry::Kind;
  py::enum_<Kind>(module, "TapeKind")
      .value("LAUNCH", Kind::kLaunch)
      .value("EVENT_RECORD", Kind::kEventRecord)
      .value("EVENT_WAIT", Kind::kEventWait)
      .value("FLAG_RECORD", Kind::kFlagRecord)
      .value("FLAG_WAIT", Kind::kFlagWait)
      .value("HOST", Kind::kHost);
  py::class_<TapeEntry>(module, "TapeEntry")
      .def_readonly("kind", &TapeEntry::kind)
      .def_readonly("name", &TapeEntry::name)
      .def_readonly("stream", &TapeEntry::stream)
      .def_readonly("source", &TapeEntry::source)
      .def_readonly("event", &TapeEntry::event)
      .def_readonly("group", &TapeEntry::group)
      .def_readonly("inputs", &TapeEntry::inputs)
      .def_readonly("outputs", &TapeEntry::outputs);
}

}  // namespace

void bind_graphs(py::module_& module) {
  module.def("install_graph_hooks", [](py::kwargs given) {
    hooks() = given;
    describe_caller = [] {
      py::gil_scoped_acquire gil;
      return hooks()["caller"]().cast<std::string>();
    };
    cuda::new_torch_pool = [](c10::DeviceIndex gpu) -> std::unique_ptr<cuda::TorchPool> {
      return std::make_unique<PythonCudaPool>(gpu);
    };
    register_accelerator_graph();
  });

  bind_tape(module);
  bind_rewrites(module);
  py::enum_<ErrorMode>(module, "ErrorMode")
      .value("GLOBAL", ErrorMode::kGlobal)
      .value("THREAD_LOCAL", ErrorMode::kThreadLocal)
      .value("RELAXED", ErrorMode::kRelaxed);
  py::class_<Graph>(module, "Graph")
      .def(py::init())
      .def("capture_begin", &Graph::capture_begin)
      .def("capture_end", &Graph::capture_end)
      .def("cancel_capture", &Graph::cancel_capture)
      .def("replay", &Graph::replay, WithoutGil())
      .def("reset", &Graph::reset)
      .def("pool", &Graph::pool)
      .def("is_captured", [](const Graph& graph) { return graph.program() != nullptr; })
      .def("begin_rewrite", &Graph::begin_rewrite)
      .def("tape", [](const Graph& graph) -> std::optional<std::vector<TapeEntry>> {
        if (auto program = graph.program()) return program->tape;
        return std::nullopt;
      });
  module.def("new_pool_handle", &new_pool_handle);
  module.def("is_capturing", [] { return current_capture(-1) != nullptr; });
  // Unlike is_capturing, false inside a task that the engine is capturing as a whole.
  module.def("is_taping", [] { return current_capture(-1) && current_stream(-1).recorder(); });
  module.def("is_recording",
             [](c10::DeviceIndex index) { return current_stream(index).recorder() != nullptr; });
  module.def("reserved_stream_id",
             [](c10::DeviceIndex index, int number) { return reserved_stream(index, number).id; });

  py::class_<Flag, std::shared_ptr<Flag>>(module, "Flag")
      .def(py::init())
      .def(
          "record", [](Flag& flag, c10::Stream on) { flag.record(stream_of(on)); }, WithoutGil())
      .def("wait", [](Flag& flag, c10::Stream on) { flag.wait(stream_of(on)); }, WithoutGil());
  module.def(
      "record_flags",
      [](std::vector<std::shared_ptr<Flag>> flags, c10::Stream on) {
        Flag::record_all(std::move(flags), stream_of(on));
      },
      WithoutGil());

  py::class_<GroupHandle>(module, "GroupHandle")
      .def_property_readonly(
          "graph", [](const GroupHandle& self) { return uintptr_t(self.program.lock().get()); });
  module.def("begin_group", [](c10::Stream stream) {
    capture_of(stream, "graph_task_group_begin").begin_group(stream_of(stream));
  });
  module.def("end_group", [](c10::Stream stream) {
    return capture_of(stream, "graph_task_group_end").end_group(stream_of(stream));
  });
  module.def("begin_update", [](c10::Stream stream, const GroupHandle& handle) {
    begin_update(stream_of(stream), handle);
  });
  py::class_<Repeatable>(module, "Repeatable");
  py::class_<Replacement>(module, "Replacement")
      .def("__len__", [](const Replacement& self) { return self.piece->launches.size(); })
      .def("repeatable",
           [](const Replacement& self) { return Repeatable{self.group, self.piece}; });
  module.def("repeat_update", &repeat_update);
  module.def("stage_update", [](c10::Stream stream) { return stage_update(stream_of(stream)); });
  module.def("install_update", [](c10::Stream stream, const Replacement& replacement) {
    install_update(stream_of(stream), replacement, std::nullopt);
  });
  module.def("install_update", [](c10::Stream stream, const Replacement& replacement,
                                  const at::Tensor& target, std::string_view bytes) {
    install_update(stream_of(stream), replacement, write_of(target, bytes));
  });
  module.def("install_write", [](c10::Stream stream, const GroupHandle& handle,
                                 const at::Tensor& target, std::string_view bytes) {
    install_write(stream_of(stream), handle, write_of(target, bytes));
  });
  module.def("keep_for_kernels", &keep_for_kernels);
  module.def("cancel_update", [](c10::Stream stream) { cancel_update(stream_of(stream)); });

  module.def("launch_host_step", [](c10::Stream stream, py::object step, std::string name) {
    auto call = [step = Remote(std::move(step))] {
      return step.call<std::shared_ptr<Gate>>("__call__");
    };
    launch_host_step(stream_of(stream), call, std::move(name));
  });
  // Waits for the work that the engine has, whatever is held behind it.
  module.def(
      "wait_for_engine",
      [](c10::Stream stream) { engine().synchronize(stream_of(stream).engine_stream); },
      WithoutGil());
  module.def("in_task", &Stream::in_task);

  module.def("weak_ref_tensor", [](const at::Tensor& tensor) {
    TORCH_CHECK(is_npu(tensor) && tensor.has_storage(),
                "_weak_ref_tensor takes a dense npu tensor, but got ", tensor.toString());
    return alias_over(tensor, weak_storage(tensor.storage(), tensor.device()));
  });
  module.def("end_loan", [](const at::Tensor& tensor) {
    if (is_npu(tensor) && tensor.has_storage()) end_loan(tensor.storage());
  });
  module.def("is_in_graph_pool",
             [](const at::Tensor& tensor) { return graph_pool_of(tensor.storage()) != nullptr; });
  py::class_<Lease>(module, "Lease")
      .def(py::init<const Tensors&>())
      .def("take", &Lease::take)
      .def("evict", &Lease::evict);
}

}  // namespace anynpu::python
