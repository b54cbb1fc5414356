// The one way into a stream for work that may have to wait its turn.
#pragma once

#include "device/retag.h"

namespace anynpu {

using Tensors = std::vector<at::Tensor>;

constexpr c10::DeviceIndex kOnHost = -2;

enum class Randomness {
  kNone,
  kNpuOperators,   // it calls random npu operators
  kEngineDefault,  // its kernels draw from the engine's default generator
};

struct Task {
  c10::DeviceIndex device;
  // npu and host tensors. The task reads all of them, and writes those at the positions `writes`.
  Tensors inputs;
  std::vector<size_t> writes;
  // Takes the inputs as engine tensors, and returns the outputs as engine tensors.
  std::function<Tensors(Tensors)> run;
  // For each output, a device index or kOnHost. Outputs beyond the list go to `device`.
  std::vector<c10::DeviceIndex> output_devices;
  // Allocates the outputs without running the task, so that it can be queued. If this is missing
  // or has no answer, the caller waits for a held stream.
  std::function<std::optional<Tensors>()> allocate_outputs;
  Randomness randomness = Randomness::kNone;
  // Host inputs are read when the task runs. Otherwise a queued task takes copies of them.
  bool shares_host_inputs = false;
};

// Runs `task` on its device's current stream: at once, or queued if the stream is held. The current
// streams of other devices that it touches are ordered before and after it.
ANYNPU_API Tensors submit(Task task);

// The thread state in which engine kernels run.
class TaskScope {
 public:
  explicit TaskScope(const Stream& stream) : entered_(stream) {}

 private:
  // The user's autocast of plain CPU or CUDA work must not reach inside an npu operator.
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{
      c10::DispatchKeySet{c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA}};
  EnteredStream entered_;
};

}  // namespace anynpu
