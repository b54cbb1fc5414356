// Shows PyTorch's profiler when an engine is working, for one that has no tracer of its own.
#pragma once

#include "device/streams.h"

namespace at {
struct RecordFunction;
}

namespace anynpu {

// While profiling is on, its life is a range called "anynpu <kind> npu:<device> stream <id>".
class ANYNPU_API ProfiledWork {
 public:
  ProfiledWork(const char* kind, const Stream& stream) {
    if (C10_UNLIKELY(enabled.load(std::memory_order_relaxed))) begin(kind, stream);
  }
  ~ProfiledWork() {
    if (C10_UNLIKELY(range_)) end();
  }
  ProfiledWork(const ProfiledWork&) = delete;

  static std::atomic<bool> enabled;

 private:
  void begin(const char* kind, const Stream& stream);
  void end();

  at::RecordFunction* range_ = nullptr;
};

}  // namespace anynpu
