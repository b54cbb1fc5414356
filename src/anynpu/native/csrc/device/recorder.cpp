#include "device/recorder.h"

namespace anynpu {
namespace {

std::mutex captures_mutex;
auto& captures = *new std::vector<const CaptureUnderWay*>;

}  // namespace

std::atomic<int> CaptureUnderWay::count_ = 0;

CaptureUnderWay::CaptureUnderWay(ErrorMode mode) : mode(mode) {
  std::lock_guard lock(captures_mutex);
  captures.push_back(this);
  ++count_;
}

CaptureUnderWay::~CaptureUnderWay() {
  std::lock_guard lock(captures_mutex);
  std::erase(captures, this);
  --count_;
}

void CaptureUnderWay::check_modes(const char* what) {
  if (Stream::in_task()) return;
  std::lock_guard lock(captures_mutex);
  for (const CaptureUnderWay* capture : captures) {
    bool global = capture->mode == ErrorMode::kGlobal;
    bool own =
        capture->mode == ErrorMode::kThreadLocal && capture->thread == std::this_thread::get_id();
    TORCH_CHECK(!global && !own, what,
                " is not permitted while an NPU graph is being captured with capture_error_mode='",
                global ? "global" : "thread_local",
                "'. Use pinned memory and non_blocking=True, or move it out of the capture.");
  }
}

}  // namespace anynpu
