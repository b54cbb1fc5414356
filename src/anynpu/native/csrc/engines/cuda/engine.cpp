// Reaches CUDA through PyTorch's device-generic interfaces, so the build needs no CUDA toolkit.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>

#include "engines/cuda/graphs.h"
#include "engines/cuda/kernels.h"
#include "engines/cuda/memory.h"
#include "engines/cuda/runtime.h"

namespace anynpu::cuda {
namespace {

class CudaEvent final : public EngineEvent {
 public:
  explicit CudaEvent(bool timing)
      : event_(c10::kCUDA,
               timing ? c10::EventFlag::BACKEND_DEFAULT : c10::EventFlag::PYTORCH_DEFAULT) {}
  void record(c10::Stream stream) override { event_.record(stream); }
  void block(c10::Stream stream) override { event_.block(stream); }
  bool query() override { return event_.query(); }
  void synchronize() override { event_.synchronize(); }
  double milliseconds_until(EngineEvent& end) override {
    return event_.elapsedTime(static_cast<CudaEvent&>(end).event_);
  }

 private:
  c10::Event event_;
};

class CudaEngine final : public Engine {
 public:
  CudaEngine() : Engine(c10::kCUDA, c10::BackendComponent::CUDABit) {}

  void initialize(int) override {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    runtime_ = c10::impl::getDeviceGuardImpl(c10::kCUDA);
    several_gpus_ = runtime_->deviceCount() > 1;
  }
  c10::Device device(int hardware_index) override {
    return {c10::kCUDA, c10::DeviceIndex(hardware_index)};
  }
  EngineMemory& memory() override { return cuda::memory(); }
  std::shared_ptr<EnginePool> new_graph_pool(Placement where) override {
    return cuda::new_graph_pool(where.device);
  }
  void register_kernels() override { cuda::register_kernels(); }

  Context enter(Placement where, c10::Stream stream) override {
    Context previous;
    if (several_gpus_) previous.device = runtime_->exchangeDevice(where.device).index();
    previous.stream = runtime_->exchangeStream(stream).id();
    return previous;
  }
  void leave(c10::Stream stream, Context previous) noexcept override {
    if (previous.stream != stream.id()) {
      runtime_->exchangeStream(c10::Stream(c10::Stream::UNSAFE, stream.device(), previous.stream));
    }
    if (several_gpus_) runtime_->uncheckedSetDevice({c10::kCUDA, previous.device});
  }

  c10::Stream default_stream(c10::Device device) override {
    return runtime_->getDefaultStream(device);
  }
  // Not from PyTorch's pool, which hands each stream out many times: a capture would take in the
  // work of whoever else had it.
  c10::Stream new_stream(c10::Device device, bool high_priority) override {
    c10::DeviceGuard placed(device);
    runtime::Handle handle = nullptr;
    runtime::create_stream(&handle, runtime::kNonBlockingStream, high_priority ? -1 : 0);
    return c10::Stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(handle));
  }
  void* native_handle(c10::Stream stream) override { return runtime::handle_of(stream); }
  bool query(c10::Stream stream) override { return runtime_->queryStream(stream); }
  void synchronize(c10::Stream stream) override { runtime_->synchronizeStream(stream); }
  void synchronize(c10::Device device) override { runtime_->synchronizeDevice(device.index()); }
  std::unique_ptr<EngineEvent> new_event(bool timing) override {
    return std::make_unique<CudaEvent>(timing);
  }

  at::Generator default_generator(c10::Device device) override {
    return at::detail::getCUDAHooks().getDefaultGenerator(device.index());
  }
  at::Generator new_generator(c10::Device device) override {
    return at::detail::getCUDAHooks().getNewGenerator(device.index());
  }

  // A task's use of Philox counters is unknown until it runs. Stepping round the 64-bit counter by
  // the golden ratio keeps any N tasks about 2^63 / N apart.
  void position(at::Generator& generator, Draw draw) override {
    constexpr uint64_t kQuarterGolden = 0x278dde6e5fd29f05;  // offsets advance by 4
    // In a capture, set_offset is refused and this sets the offset within the graph.
    draw.offset *= kQuarterGolden;
    at::TensorBase state = at::detail::empty_cpu({sizeof(Draw)}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), &draw, sizeof(Draw));
    generator.unsafeGetGeneratorImpl()->set_state(*state.unsafeGetTensorImpl());
  }

 private:
  const c10::impl::DeviceGuardImplInterface* runtime_ = nullptr;
  bool several_gpus_ = false;
};

}  // namespace
}  // namespace anynpu::cuda

std::unique_ptr<anynpu::Engine> anynpu::make_cuda_engine() {
  return std::make_unique<cuda::CudaEngine>();
}
