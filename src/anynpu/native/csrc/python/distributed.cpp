// c10d's interfaces, answered by anynpu/distributed/. PyTorch calls them from C++, as DDP does, and
// gives Python no way to override them.
#include <pybind11/chrono.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "device/devices.h"
#include "python/objects.h"

namespace anynpu::python {
namespace {

using at::Tensor;
using TensorVector = std::vector<Tensor>;
using TensorVectors = std::vector<TensorVector>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

class PythonWork final : public c10d::Work {
 public:
  explicit PythonWork(py::object work) : work_(std::move(work)) {}

  bool isCompleted() override { return work_.call<bool>("is_completed"); }
  int sourceRank() const override { return work_.call<int>("source_rank"); }
  TensorVector result() override { return work_.call<TensorVector>("result"); }
  void synchronize() override { wait(kNoTimeout); }

  bool wait(std::chrono::milliseconds timeout) override {
    work_.call("wait", timeout);
    if (c10d::allow_inflight_collective_as_graph_input()) {
      c10d::unregister_work(WorkPointer::unsafe_reclaim_from_nonowning(this));
    }
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    TensorVector tensors = result();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                           std::vector{tensors.at(0).device()});
    auto complete = [future, tensors](std::optional<std::string> error) {
      if (!error) return future->markCompleted(tensors);
      future->setError(std::make_exception_ptr(std::runtime_error(*error)));
    };
    py::gil_scoped_acquire gil;
    work_.call("when_done", py::cpp_function(complete, py::call_guard<py::gil_scoped_release>()));
    return future;
  }

 private:
  const Remote work_;
};

// Calls the methods of its Python subclass, which keeps itself alive until it is shut down.
class PythonBackend final : public c10d::Backend {
 public:
  PythonBackend(int rank, int size) : Backend(rank, size) {}

  const std::string getBackendName() const override { return "hccl"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return calls_; }
  void setTimeout(std::chrono::milliseconds timeout) override { call("_set_timeout", timeout); }
  void shutdown() override { close(/*abort=*/false); }
  void abort() override { close(/*abort=*/true); }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { call("_begin_batch"); }
  WorkPointer endCoalescing() override { return call("_end_batch"); }

  WorkPointer barrier(const c10d::BarrierOptions& options) override {
    return call("_barrier", options);
  }
  WorkPointer broadcast(TensorVector& tensors, const c10d::BroadcastOptions& options) override {
    return call("_broadcast", tensors, options);
  }
  WorkPointer reduce(TensorVector& tensors, const c10d::ReduceOptions& options) override {
    return call("_reduce", tensors, options);
  }
  WorkPointer allreduce(TensorVector& tensors, const c10d::AllreduceOptions& options) override {
    return call("_all_reduce", tensors, options);
  }
  WorkPointer allreduce_coalesced(TensorVector& tensors,
                                  const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPointer allgather(TensorVectors& outputs, TensorVector& inputs,
                        const c10d::AllgatherOptions& options) override {
    return call("_all_gather", outputs, inputs, options);
  }
  WorkPointer _allgather_base(Tensor& output, Tensor& input,
                              const c10d::AllgatherOptions& options) override {
    return call("_all_gather_into_tensor", TensorVector{output}, TensorVector{input}, options);
  }
  WorkPointer allgather_into_tensor_coalesced(TensorVector& outputs, TensorVector& inputs,
                                              const c10d::AllgatherOptions& options) override {
    return call("_all_gather_into_tensor", outputs, inputs, options);
  }
  WorkPointer gather(TensorVectors& outputs, TensorVector& inputs,
                     const c10d::GatherOptions& options) override {
    return call("_gather", outputs, inputs, options);
  }

  WorkPointer scatter(TensorVector& outputs, TensorVectors& inputs,
                      const c10d::ScatterOptions& options) override {
    return call("_scatter", outputs, inputs, options);
  }
  WorkPointer reduce_scatter(TensorVector& outputs, TensorVectors& inputs,
                             const c10d::ReduceScatterOptions& options) override {
    return call("_reduce_scatter", outputs, inputs, options);
  }
  WorkPointer _reduce_scatter_base(Tensor& output, Tensor& input,
                                   const c10d::ReduceScatterOptions& options) override {
    return call("_reduce_scatter_tensor", TensorVector{output}, TensorVector{input}, options);
  }
  WorkPointer reduce_scatter_tensor_coalesced(TensorVector& outputs, TensorVector& inputs,
                                              const c10d::ReduceScatterOptions& options) override {
    return call("_reduce_scatter_tensor", outputs, inputs, options);
  }

  WorkPointer alltoall(TensorVector& outputs, TensorVector& inputs,
                       const c10d::AllToAllOptions& options) override {
    return call("_all_to_all", outputs, inputs, options);
  }
  WorkPointer alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_rows,
                            std::vector<int64_t>& input_rows,
                            const c10d::AllToAllOptions& options) override {
    return call("_all_to_all_single", output, input, output_rows, input_rows, options);
  }

  WorkPointer send(TensorVector& tensors, int peer, int tag) override {
    return call("_send", tensors, peer, tag);
  }
  WorkPointer recv(TensorVector& tensors, int peer, int tag) override {
    return call("_recv", tensors, peer, tag);
  }
  WorkPointer recvAnysource(TensorVector& tensors, int tag) override {
    return call("_recv", tensors, std::nullopt, tag);
  }

 private:
  // None once the subclass's instance has gone. PyTorch may hold this part for longer.
  py::object method(const char* name) {
    return py::getattr(py::cast(c10::intrusive_ptr<PythonBackend>::reclaim_copy(this)), name,
                       py::none());
  }

  // Python gets copies of the arguments, since a queued call outlives them.
  template <class... Arguments>
  WorkPointer call(const char* name, Arguments... arguments) {
    py::gil_scoped_acquire gil;
    py::object function = method(name);
    TORCH_CHECK(!function.is_none(), "This hccl process group has been destroyed");
    py::object work = function(std::move(arguments)...);
    if (work.is_none()) return nullptr;
    ++calls_;
    return c10::make_intrusive<PythonWork>(std::move(work));
  }

  void close(bool abort) {
    py::gil_scoped_acquire gil;
    if (py::object function = method("_close"); !function.is_none()) function(abort);
  }

  std::atomic<uint64_t> calls_ = 0;
};

}  // namespace

void bind_distributed(py::module_& module) {
  py::module_::import("torch.distributed");  // it registers the base class
  py::class_<PythonBackend, c10d::Backend, c10::intrusive_ptr<PythonBackend>>(module, "Backend")
      .def(py::init<int, int>());
}

}  // namespace anynpu::python
