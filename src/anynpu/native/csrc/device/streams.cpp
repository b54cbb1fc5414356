#include "device/streams.h"

#include <ATen/ThreadLocalState.h>

#include <condition_variable>

namespace anynpu {

void (*run_blocking)(const std::function<void()>&) = [](const auto& wait) { wait(); };

namespace {

constexpr int kPoolSize = 32;
// Id 0 is the default stream. The pool of normal priority follows, then that of high priority.
constexpr int kStreamsPerDevice = 1 + 2 * kPoolSize;

std::atomic<Stream*> streams[kMaxDevices][kStreamsPerDevice];
std::atomic<unsigned> next_pooled[kMaxDevices][2];
thread_local Stream* current_streams[kMaxDevices];
thread_local bool running_backlog = false;

// One lock guards every backlog and gate. Streams that are not held never take it.
std::mutex backlog_mutex;
auto& backlog_changed = *new std::condition_variable;
int streams_draining = 0;
std::chrono::duration<double> stall_timeout{60};

Stream& stream_at(c10::DeviceIndex index, c10::StreamId id) {
  Placement where = placement(index);
  TORCH_CHECK(id >= 0 && id < kStreamsPerDevice, "npu:", int(where.npu), " has no stream ", id);
  auto& slot = streams[where.npu][id];
  if (Stream* stream = slot.load(std::memory_order_acquire)) return *stream;

  bool high_priority = id > kPoolSize;
  auto created =
      std::make_unique<Stream>(where, id, high_priority,
                               id == 0 ? engine().default_stream(where.device)
                                       : engine().new_stream(where.device, high_priority));
  Stream* winner = nullptr;
  return slot.compare_exchange_strong(winner, created.get()) ? *created.release() : *winner;
}

}  // namespace

void Gate::open() {
  std::vector<Stream*> waiting;
  {
    std::lock_guard lock(backlog_mutex);
    open_.store(true, std::memory_order_release);
    waiting.swap(waiting_);
  }
  backlog_changed.notify_all();
  for (Stream* stream : waiting) stream->drain();
}

void Gate::wait() {
  if (!is_open()) Stream::wait_until([this] { return is_open(); }, opener_, this);
}

bool Stream::in_task() {
  return running_backlog;
}

void Stream::hold_until(std::shared_ptr<Gate> gate) {
  if (!gate->is_open()) push({std::move(gate), nullptr});
}

void Stream::enqueue(std::function<void()> work) {
  // It may run on another thread, and must see the submitter's dispatch keys and modes.
  push({nullptr, [work = std::move(work), state = at::ThreadLocalState()] {
          at::ThreadLocalStateGuard restored(state);
          work();
        }});
}

void Stream::push(Step step) {
  {
    std::lock_guard lock(backlog_mutex);
    backlog_.push_back(std::move(step));
    if (held_.exchange(true)) return;
  }
  drain();
}

void Stream::drain() {
  std::unique_lock lock(backlog_mutex);
  if (std::exchange(draining_, true)) return;
  ++streams_draining;
  while (!backlog_.empty()) {
    if (auto& gate = backlog_.front().gate; gate && !gate->is_open()) {
      gate->waiting_.push_back(this);
      break;
    }
    std::function<void()> work = std::move(backlog_.front().work);
    backlog_.pop_front();
    if (!work) continue;

    lock.unlock();
    std::exception_ptr failure;
    bool was_running = std::exchange(running_backlog, true);
    try {
      EnteredStream entered(*this);
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    running_backlog = was_running;
    work = nullptr;  // may need the GIL, so not under the lock
    lock.lock();
    if (!failure_) failure_ = failure;
  }
  --streams_draining;
  draining_ = false;
  held_.store(!backlog_.empty(), std::memory_order_release);
  backlog_changed.notify_all();
}

// Waits for `done`, which depends on the backlog of `stream`, or else directly on `gate`.
void Stream::wait_until(const std::function<bool()>& done, Stream* stream, Gate* gate) {
  std::shared_ptr<Gate> blocker;
  bool stalled = false;
  run_blocking([&] {
    std::unique_lock lock(backlog_mutex);
    while (!done()) {
      bool timed_out = backlog_changed.wait_for(lock, stall_timeout) == std::cv_status::timeout;
      if (!timed_out || streams_draining > 0 || done()) continue;
      // Follow waits between streams to the gate that they all stand behind.
      for (; stream && !stream->backlog_.empty(); stream = blocker->opener_) {
        blocker = stream->backlog_.front().gate;
      }
      stalled = true;
      return;
    }
  });
  if (!stalled) return;
  if (blocker) gate = blocker.get();
  gate->open();
  TORCH_CHECK(false, "An npu stream is stalled: nothing opened ", gate->name_, " within ",
              stall_timeout.count(), " s (ANYNPU_STALL_TIMEOUT). It has been opened now, so the ",
              "stream is usable again.");
}

void Stream::flush() {
  if (defers()) wait_until([this] { return !held_; }, this, nullptr);
  std::unique_lock lock(backlog_mutex);
  std::exception_ptr failure = std::exchange(failure_, nullptr);
  lock.unlock();
  if (failure) std::rethrow_exception(failure);
}

bool Stream::query() {
  return !defers() && engine().query(engine_stream);
}

void Stream::synchronize() {
  flush();
  run_blocking([this] { engine().synchronize(engine_stream); });
}

Stream& default_stream(c10::DeviceIndex index) {
  return stream_at(index, 0);
}

Stream& pooled_stream(c10::DeviceIndex index, int priority) {
  bool high = priority < 0;
  unsigned turn = next_pooled[checked_index(index)][high]++;
  return stream_at(index, 1 + high * kPoolSize + turn % kPoolSize);
}

Stream& current_stream(c10::DeviceIndex index) {
  initialize();
  if (C10_UNLIKELY(index < 0 || index >= kMaxDevices)) index = checked_index(index);
  Stream*& stream = current_streams[index];
  if (C10_UNLIKELY(!stream)) stream = &default_stream(index);
  return *stream;
}

void set_current_stream(Stream& stream) {
  current_streams[stream.where.npu] = &stream;
}

Stream& stream_of(c10::Stream stream) {
  TORCH_CHECK(stream.device_type() == kNpu, "Expected an npu stream, but got ", stream);
  return stream_at(stream.device_index(), stream.id());
}

void synchronize_device(c10::DeviceIndex index) {
  Placement where = placement(index);
  for (auto& slot : streams[where.npu]) {
    if (Stream* stream = slot.load(std::memory_order_acquire)) stream->flush();
  }
  run_blocking([&] { engine().synchronize(where.device); });
}

void set_stall_timeout(double seconds) {
  stall_timeout = std::chrono::duration<double>(seconds);
}

}  // namespace anynpu
