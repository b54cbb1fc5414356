#include "device/streams.h"

#include <ATen/ThreadLocalState.h>
#include <c10/util/ScopeExit.h>

#include <condition_variable>
#include <span>

#include "device/failures.h"
#include "device/observer.h"
#include "device/recorder.h"

namespace anynpu {

void (*run_blocking)(const std::function<void()>&) = [](const auto& wait) { wait(); };
void (*check_interrupt)() = [] {};

namespace {

constexpr int kPoolSize = 32;
// Id 0 is the default stream. The pool of normal priority follows, then that of high priority, then
// the reserved streams, and then a companion for each of those.
constexpr int kFirstReserved = 1 + 2 * kPoolSize;
constexpr int kFirstCompanion = kFirstReserved + kReservedStreams;
constexpr int kStreamsPerDevice = 2 * kFirstCompanion;

std::atomic<Stream*> streams[kMaxDevices][kStreamsPerDevice];
std::atomic<unsigned> next_pooled[kMaxDevices][2];
thread_local std::array<Stream*, kMaxDevices> current_streams;
thread_local bool running_task = false;
thread_local std::exception_ptr stall_being_cleared;

// One lock guards every backlog and gate. Streams that are not held never take it. Threads wait for
// it with the GIL, so nothing that may own a Python object is run or destroyed under it.
std::mutex backlog_mutex;
auto& backlog_changed = *new std::condition_variable;
std::chrono::duration<double> stall_timeout{60};
constexpr std::chrono::milliseconds kInterruptPeriod{50};

Stream& stream_at(c10::DeviceIndex index, c10::StreamId id) {
  Placement where = placement(index);
  TORCH_CHECK(id >= 0 && id < kStreamsPerDevice, "npu:", int(where.npu), " has no stream ", id);
  auto& slot = streams[where.npu][id];
  if (Stream* stream = slot.load(std::memory_order_acquire)) return *stream;

  bool high_priority = id > kPoolSize && id < kFirstReserved;
  auto created =
      std::make_unique<Stream>(where, id, high_priority,
                               id == 0 ? engine().default_stream(where.device)
                                       : engine().new_stream(where.device, high_priority));
  Stream* winner = nullptr;
  return slot.compare_exchange_strong(winner, created.get()) ? *created.release() : *winner;
}

std::exception_ptr stall_at(const std::string& gate) {
  return std::make_exception_ptr(c10::Error(
      {__func__, __FILE__, __LINE__},
      c10::str(
          "An npu stream is stalled: nothing opened ", gate, " within ", stall_timeout.count(),
          " s (ANYNPU_STALL_TIMEOUT). It has been opened now, so the stream is usable again.")));
}

// A thread's current device and streams.
struct Selection {
  c10::DeviceIndex device = current_device();
  std::array<Stream*, kMaxDevices> streams = current_streams;

  void apply() const {
    restore_device(device);
    current_streams = streams;
  }
};

}  // namespace

std::atomic<Observer*> Stream::observer_ = nullptr;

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

void Gate::share_stall() {
  if (!stall_being_cleared) return;
  stall_ = stall_being_cleared;
  open();
}

void Gate::wait() {
  if (!is_open()) Stream::wait_until([this] { return is_open(); }, opener_, this);
}

bool Gate::poll() {
  if (!is_open()) Stream::open_yielding_gates(opener_, this);
  return is_open();
}

bool Stream::in_task() {
  return running_task;
}

InTask::InTask(Stream& stream)
    : was_in_task_(std::exchange(running_task, true)),
      previous_device_(current_device()),
      previous_stream_(current_stream(stream.where.npu)) {
  restore_device(stream.where.npu);
  set_current_stream(stream);
}

InTask::~InTask() {
  set_current_stream(previous_stream_);
  restore_device(previous_device_);
  running_task = was_in_task_;
}

Stream& Stream::companion() const {
  return stream_at(where.npu, id + kFirstCompanion);
}

void Stream::hold_until(std::shared_ptr<Gate> gate) {
  if (!gate->is_open()) push({std::move(gate), nullptr});
}

void Stream::enqueue(std::function<void()> work) {
  // It may run on another thread, and must see the submitter's dispatch keys, modes and streams.
  Selection selection;
  selection.streams[where.npu] = this;
  auto as_submitted = [work = std::move(work), state = at::ThreadLocalState(), selection] {
    at::ThreadLocalStateGuard restored(state);
    auto put_back = c10::make_scope_exit([displaced = Selection()] { displaced.apply(); });
    selection.apply();
    work();
  };
  push({nullptr, std::move(as_submitted), submitter()});
}

void Stream::run_in_turn(Job job) {
  if (!is_held()) {
    std::shared_ptr<Gate> gate = job();
    if (!gate) return;
    hold_until(std::move(gate));
  }
  push(resumption(std::make_shared<Job>(std::move(job))));
}

Stream::Step Stream::resumption(std::shared_ptr<Job> job) {
  auto resume = [this, job] {
    std::shared_ptr<Gate> gate = (*job)();
    if (!gate) return;
    std::lock_guard lock(backlog_mutex);
    backlog_.push_front(resumption(job));
    backlog_.push_front({std::move(gate), nullptr});
  };
  return {nullptr, resume, submitter()};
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
  if (drainer_) return;
  drainer_ = std::this_thread::get_id();
  while (!backlog_.empty()) {
    if (auto& gate = backlog_.front().gate; gate && !gate->is_open()) {
      gate->waiting_.push_back(this);
      break;
    }
    Step step = std::move(backlog_.front());
    backlog_.pop_front();
    if (!step.work) continue;

    lock.unlock();
    bool was_running = std::exchange(running_task, true);
    try {
      ActingFor acting(step.submitter);
      EnteredStream entered(*this);
      step.work();
    } catch (...) {
      ActingFor acting(step.submitter);
      defer_failure(std::current_exception(), *this);
    }
    running_task = was_running;
    step = {};
    lock.lock();
  }
  drainer_.reset();
  held_.store(!backlog_.empty(), std::memory_order_release);
  backlog_changed.notify_all();
}

// Follows waits between streams to the gate that they all stand behind. Null while one is moving.
std::shared_ptr<Gate> Stream::blocker_of(Stream* stream, std::shared_ptr<Gate> gate) {
  for (; stream; stream = gate->opener_) {
    TORCH_CHECK(stream->drainer_ != std::this_thread::get_id(),
                "A queued npu task cannot wait for work that is queued behind it");
    if (stream->drainer_) return nullptr;
    if (stream->backlog_.empty()) break;
    gate = stream->backlog_.front().gate;
    if (!gate || gate->is_open()) return nullptr;
  }
  return gate;
}

void Stream::open_yielding_gates(Stream* stream, Gate* gate) {
  while (!in_task()) {
    std::unique_lock lock(backlog_mutex);
    std::shared_ptr<Gate> blocker = blocker_of(stream, {std::shared_ptr<Gate>(), gate});
    lock.unlock();
    if (!blocker || blocker->is_open() || !blocker->yields || !blocker->yields()) return;
    blocker->open();
  }
}

// Waits for `done`, which depends on the backlog of `stream`, or else directly on `gate`.
void Stream::wait_until(const std::function<bool()>& done, Stream* stream, Gate* gate) {
  using Clock = std::chrono::steady_clock;
  std::shared_ptr<Gate> blocker;
  run_blocking([&] {
    for (auto blocked_since = Clock::now(), checked = blocked_since;;) {
      if (Clock::now() - checked >= kInterruptPeriod) {
        check_interrupt();
        checked = Clock::now();
      }
      open_yielding_gates(stream, gate);
      std::unique_lock lock(backlog_mutex);
      if (done()) break;
      auto previous = std::exchange(blocker, blocker_of(stream, {std::shared_ptr<Gate>(), gate}));
      if (!blocker || blocker != previous) {
        blocked_since = Clock::now();
      } else if (Clock::now() - blocked_since >= stall_timeout) {
        if (!blocker->stall_) blocker->stall_ = stall_at(blocker->name_);
        return;
      }
      backlog_changed.wait_for(lock, kInterruptPeriod);
    }
    blocker = nullptr;
  });
  if (!blocker) return;
  defer_failure(blocker->stall_, *stream);
  stall_being_cleared = blocker->stall_;
  blocker->open();
  stall_being_cleared = nullptr;
  report_failure(*stream, /*is_over=*/false);
  std::rethrow_exception(blocker->stall_);  // inside a task, nothing is reported
}

void Stream::flush() {
  TORCH_CHECK(!recorder(), "Waiting for an npu stream is not permitted while it is ",
              capture() ? "capturing an NPU graph." : "updating a task group.");
  if (is_held()) wait_until([this] { return !held_; }, this, nullptr);
  report_failure(*this, /*is_over=*/false);
}

bool Stream::query() {
  TORCH_CHECK(!capture(), "Querying an npu stream is not permitted while it is capturing.");
  if (is_held()) open_yielding_gates(this, nullptr);
  bool is_over = !is_held() && engine().query(engine_stream);
  report_failure(*this, is_over);
  if (!is_over) return false;
  if (Observer* listener = observer()) listener->stream_finished(*this);
  return true;
}

void Stream::synchronize() {
  flush();
  run_blocking([this] { engine().synchronize(engine_stream); });
  if (Observer* listener = observer()) listener->stream_finished(*this);
  conclude_wait(*this);
}

Stream& default_stream(c10::DeviceIndex index) {
  return stream_at(index, 0);
}

Stream& pooled_stream(c10::DeviceIndex index, int priority) {
  bool high = priority < 0;
  unsigned turn = next_pooled[checked_index(index)][high]++;
  return stream_at(index, 1 + high * kPoolSize + turn % kPoolSize);
}

Stream& reserved_stream(c10::DeviceIndex index, int number) {
  TORCH_CHECK(number >= 0 && number < kReservedStreams, "There is no reserved stream ", number);
  return stream_at(index, kFirstReserved + number);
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

Stream& stream_with_handle(int64_t index, const void* handle) {
  TORCH_CHECK(handle, "The npu stream is nullptr, which is not the handle of a stream");
  initialize();
  bool any = index == -1;
  int first = any ? 0 : checked_index(index);
  for (auto& device : std::span(streams).subspan(first, any ? device_count() : 1)) {
    for (auto& slot : device) {
      if (slot.load(std::memory_order_acquire) == handle) return *slot;
    }
  }
  TORCH_CHECK(false, handle, " is not the handle of a stream of npu",
              any ? "" : c10::str(":", index), " (not managed by torch_npu",
              any ? ")" : " on that device)");
}

std::vector<Stream*> streams_made() {
  std::vector<Stream*> made;
  for (auto& device : streams) {
    for (auto& slot : device) {
      if (Stream* stream = slot.load(std::memory_order_acquire)) made.push_back(stream);
    }
  }
  return made;
}

void synchronize_device(c10::DeviceIndex index) {
  Placement where = placement(index);
  current_stream(where.npu).flush();
  CaptureUnderWay::check_unsafe_call("Synchronizing an npu device");
  std::vector<Stream*> ordinary;
  for (auto& slot : streams[where.npu]) {
    Stream* stream = slot.load(std::memory_order_acquire);
    if (stream && stream->id < kFirstCompanion && !stream->recorder()) ordinary.push_back(stream);
  }
  for (Stream* stream : ordinary) stream->flush();
  run_blocking([&] {
    // CUDA ends every capture on a GPU that is synchronized as a whole.
    if (!CaptureUnderWay::any()) return engine().synchronize(where.device);
    for (Stream* stream : ordinary) engine().synchronize(stream->engine_stream);
  });
  if (Observer* observer = Stream::observer()) {
    for (Stream* stream : ordinary) observer->stream_finished(*stream);
  }
  conclude_wait(current_stream(where.npu));
}

void set_stall_timeout(double seconds) {
  stall_timeout = std::chrono::duration<double>(seconds);
}

}  // namespace anynpu
