// The one way into a stream for work that may have to wait its turn.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/GradMode.h>

#include "device/profiling.h"
#include "device/random.h"
#include "device/retag.h"

namespace anynpu {

using Tensors = std::vector<at::Tensor>;

constexpr c10::DeviceIndex kOnHost = -2;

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
  // The npu generator that it draws from, if not the device's default.
  std::optional<at::Generator> generator;

  // The rest is for graphs.
  std::string name = "task";
  // Those of the operator `name`, if it is one, with a blank for each of the inputs.
  std::optional<std::vector<c10::IValue>> arguments;
  bool is_copy = false;
  // Set if it also acts on the host, so that each replay must run it and not just its kernels.
  bool calls_host = false;
  // Set if the task is known not to wait for the device. Otherwise `allocate_outputs` is asked.
  bool never_waits = false;
  // Set if it has no outputs, and resizes none of the inputs that it writes.
  bool writes_only = false;
  // May give a quicker way than `run` to put the results in `outputs`, for replays.
  std::function<std::function<void()>(const Tensors& inputs, const Tensors& outputs)> bind;
};

// Runs `task` on its device's current stream: at once, or queued if the stream is held. The current
// streams of other devices that it touches are ordered before and after it.
ANYNPU_API Tensors submit(Task task);

// Crosses to the engine, runs `task` and crosses back. The caller provides the scopes.
Tensors run_now(Task& task, const Stream& stream);
// A function that runs `task` on engine tensors, and puts its results in `promised`.
std::function<void()> delivering(const Task& task, Tensors inputs, Tensors promised);

// The thread state in which engine kernels run.
class TaskScope {
 public:
  explicit TaskScope(const Stream& stream) : entered_(stream), profiled_("task", stream) {}

 private:
  // The user's autocast of plain CPU or CUDA work must not reach inside an npu operator.
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{
      c10::DispatchKeySet{c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA}};
  EnteredStream entered_;
  ProfiledWork profiled_;
};

// The same for recorded tasks, which must not depend on the modes of whoever happens to run them.
class ReplayScope {
 public:
  explicit ReplayScope(Stream& stream)
      : inside_(stream), entered_(stream), profiled_("graph replay", stream) {}

 private:
  c10::AutoGradMode no_grad_{false};
  c10::impl::ForceDispatchKeyGuard below_autograd_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
          c10::python_ks};
  InTask inside_;
  EnteredStream entered_;
  ProfiledWork profiled_;
};

}  // namespace anynpu
