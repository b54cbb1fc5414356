// Note [Random numbers]
// An npu generator is a (seed, offset) pair. A random task reserves the current offset when it is
// submitted, and runs on an engine generator whose whole state derives from that pair. So numbers
// follow the order of host calls, whenever and wherever the tasks run.
#pragma once

#include <mutex>

#include "device/devices.h"

namespace anynpu {

// As in torch.cuda, offsets are multiples of 4.
constexpr uint64_t kOffsetStep = 4;

// Where a task's kernels get their numbers.
enum class Randomness {
  kNone,
  kOwnGenerator,   // from RandomScope::generator()
  kNpuOperators,   // it calls random npu operators
  kEngineDefault,  // from the engine's default generator
};

ANYNPU_API const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);

// The state of `generator`, or else of the device's default.
std::shared_ptr<Draw> state_of(c10::DeviceIndex index,
                               const std::optional<at::Generator>& generator);
// Moves a state on by `advance`, and returns where it was.
Draw reserve_draws(Draw& state, uint64_t advance);
// Reserves a draw from `generator`, or else from the device's default. Inside a random task, the
// default is a sequence that derives from that task's draw.
ANYNPU_API Draw reserve_draw(c10::DeviceIndex index, const std::optional<at::Generator>& generator);

// An engine generator for a kernel that takes one.
at::Generator engine_generator(c10::Device device, Draw draw);

// Marks the run of a random task. For kEngineDefault, it borrows the engine's default generator.
class ANYNPU_API RandomScope {
 public:
  RandomScope(c10::Device device, Draw draw, Randomness randomness);
  // While the engine captures kernels, which will draw from `captured` at each replay.
  RandomScope(at::Generator captured, Randomness randomness);
  ~RandomScope();
  RandomScope(const RandomScope&) = delete;

  static const at::Generator& generator();
  // If so, random operators inside the task simply go on drawing from it.
  static bool default_is_borrowed();

 private:
  friend Draw reserve_draw(c10::DeviceIndex, const std::optional<at::Generator>&);

  void borrow_default(c10::Device device);

  RandomScope* const outer_;
  Draw next_inner_{};
  at::Generator generator_;
  std::unique_lock<std::recursive_mutex> loan_;
  // One of the two puts the default generator back.
  c10::intrusive_ptr<c10::TensorImpl> values_before_loan_;
  at::Generator state_before_loan_;
};

}  // namespace anynpu
