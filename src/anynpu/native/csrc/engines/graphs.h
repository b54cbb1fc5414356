// What graphs ask of an engine. See Note [Graphs].
#pragma once

#include <functional>

#include "engines/engine.h"

namespace anynpu {

// The kernels that a run of tasks launched while the engine was capturing them.
class Kernels {
 public:
  virtual ~Kernels() = default;
  // Whether a KernelChain can take them, if they draw no numbers.
  virtual bool is_linkable() const = 0;
  // For all others. Numbers are drawn relative to the position that their generator has now.
  virtual void launch_alone() = 0;
};

// Launches several Kernels in order, as one. It is quickest when few of them differ from last time.
class KernelChain {
 public:
  virtual ~KernelChain() = default;
  virtual void launch(const std::vector<std::shared_ptr<Kernels>>& links, c10::Stream stream) = 0;
};

// Captures kernels, with their memory in one pool. The caller has entered `stream`.
class KernelCapturer {
 public:
  virtual ~KernelCapturer() = default;
  // The kernels may draw from the state that the engine's default generator has at this call.
  virtual void begin(c10::Stream stream) = 0;
  // Whether a kernel has done something that cannot be captured.
  virtual bool is_spoiled(c10::Stream stream) = 0;
  // Null if the capture was spoiled.
  virtual std::shared_ptr<Kernels> end(c10::Stream stream) = 0;
  // All of that at once and much faster, for linkable kernels that draw no numbers.
  virtual std::shared_ptr<Kernels> capture(c10::Stream stream,
                                           const std::function<void()>& launch) = 0;
  virtual std::unique_ptr<KernelChain> new_chain() = 0;
};

// Memory that is reused only by captures, and so stays valid for replays after it is freed.
class EnginePool {
 public:
  virtual ~EnginePool() = default;
  virtual c10::Allocator* allocator() = 0;
  // Null if the engine has no graphs of its own, so that replays run the tasks.
  virtual std::unique_ptr<KernelCapturer> new_capturer() = 0;
};

}  // namespace anynpu
