#include "device/profiling.h"

#include <ATen/record_function.h>

namespace anynpu {
namespace {

// What a task issues is part of that task.
thread_local bool in_range = false;

}  // namespace

std::atomic<bool> ProfiledWork::enabled = false;

void ProfiledWork::begin(const char* kind, const Stream& stream) {
  if (in_range) return;
  auto range = std::make_unique<at::RecordFunction>(at::RecordScope::FUNCTION);
  if (!range->isActive()) return;
  range->before(c10::str("anynpu ", kind, " npu:", int(stream.where.npu), " stream ", stream.id));
  range_ = range.release();
  in_range = true;
}

void ProfiledWork::end() {
  delete range_;
  in_range = false;
}

}  // namespace anynpu
