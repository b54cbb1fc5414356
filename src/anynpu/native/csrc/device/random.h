// Note [Random numbers]
// An npu generator is a (seed, offset) pair. A random task reserves the current offset when it is
// submitted, and runs on an engine generator whose whole state derives from that pair. So numbers
// follow the order of host calls, whenever and wherever the tasks run.
#pragma once

#include <mutex>

#include "device/devices.h"

namespace anynpu {

ANYNPU_API const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);

// Reserves a draw from `generator`, or else from the device's default. Inside a random task, the
// default is a sequence that derives from that task's draw.
ANYNPU_API Draw reserve_draw(c10::DeviceIndex index, const std::optional<at::Generator>& generator);

// An engine generator for a kernel that takes one.
at::Generator engine_generator(c10::Device device, Draw draw);

// Marks the run of a random task that takes no generator.
class ANYNPU_API RandomScope {
 public:
  // With `borrow_default`, the engine's default generator is set from the draw and put back
  // afterwards. Without it, the task must get its numbers from npu operators.
  RandomScope(c10::Device device, Draw draw, bool borrow_default);
  ~RandomScope();
  RandomScope(const RandomScope&) = delete;

 private:
  Draw next_inner_;
  Draw* next_outer_;
  std::unique_lock<std::recursive_mutex> loan_;
  at::Generator borrowed_;
  c10::intrusive_ptr<c10::TensorImpl> state_before_loan_;
};

}  // namespace anynpu
