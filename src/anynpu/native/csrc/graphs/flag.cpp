#include "graphs/flag.h"

#include "graphs/capture.h"

namespace anynpu {

std::atomic<uint64_t> Flag::last_id_ = 0;

void Flag::record(Stream& stream) {
  TORCH_CHECK(stream.where.npu == device_, "An ExternalEvent of npu:", int(device_),
              " cannot be recorded on a stream of npu:", int(stream.where.npu));
  if (Capture* capture = Capture::of(stream)) {
    capture->add_record(shared_from_this(), stream);
  } else {
    stream.run_in_turn([flag = shared_from_this(), &stream] {
      flag->set(stream);
      return nullptr;
    });
  }
  waited_last_ = false;
}

void Flag::wait(Stream& stream) {
  TORCH_CHECK(!waited_last_,
              "A single record operation cannot be associated with multiple wait operations: "
              "call ExternalEvent.record() between two calls of wait().");
  if (Capture* capture = Capture::of(stream)) {
    capture->add_wait(shared_from_this(), stream);
  } else {
    std::string name = c10::str("ExternalEvent ", id, ", waited for at ", describe_caller());
    stream.run_in_turn([flag = shared_from_this(), &stream, name, first = true]() mutable {
      return std::exchange(first, false) ? flag->take(stream, name) : nullptr;
    });
  }
  waited_last_ = true;
}

void Flag::set(Stream& stream) {
  std::unique_lock lock(mutex_);
  // An update stream is usually idle, and a GPU is slow to wait even for an event that is due.
  follows_work_ = !engine().query(stream.engine_stream);
  if (follows_work_) {
    if (!event_) event_ = engine().new_event(/*timing=*/false);
    event_->record(stream.engine_stream);
  }
  while (!waiters_.empty() && waiters_.front().gate->is_open()) waiters_.pop_front();  // timed out
  is_set_ = waiters_.empty();
  if (is_set_) return;
  Waiter waiter = std::move(waiters_.front());
  waiters_.pop_front();
  if (follows_work_) event_->block(waiter.stream->engine_stream);
  lock.unlock();
  waiter.gate->open();
}

std::shared_ptr<Gate> Flag::take(Stream& stream, const std::string& name) {
  std::lock_guard lock(mutex_);
  if (!std::exchange(is_set_, false)) {
    return waiters_.emplace_back(Waiter{&stream, std::make_shared<Gate>(name)}).gate;
  }
  if (follows_work_) event_->block(stream.engine_stream);
  return nullptr;
}

}  // namespace anynpu
