#pragma once

#include "device/task.h"

namespace anynpu {

// Which of a graph's generators a random task draws from, and how far past its state at replay.
struct DrawSlot {
  size_t generator = 0;
  uint64_t offset = 0;
};

// A task bound to addresses, which can run any number of times.
struct Launch {
  std::string name;
  bool is_copy;
  Randomness randomness;
  DrawSlot draw;
  // Engine and host tensors. Those in the graph's pool own nothing, so that it can reuse them.
  Tensors inputs;
  Tensors outputs;
  std::function<void()> run;
};

// Takes a task's inputs, as they are now, before the task gives them up.
class LaunchBuilder {
 public:
  // Tensors in `pool` are not kept alive.
  LaunchBuilder(const Task& task, const EnginePool* pool);
  // Call it when the outputs exist and the written inputs have their final sizes.
  std::shared_ptr<Launch> finish(const Task& task, const Tensors& outputs);

 private:
  at::Tensor bound(const at::Tensor& tensor) const;

  const EnginePool* const pool_;
  Tensors inputs_;
  Tensors written_;
  std::vector<std::pair<size_t, size_t>> repeats_;  // positions in inputs_ and in written_
};

// Allocates what `task` will return. Throws if only running it can tell. `where` ends the message.
Tensors promise_outputs(const Task& task, const char* where);

}  // namespace anynpu
