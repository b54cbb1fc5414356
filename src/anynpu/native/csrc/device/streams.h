// Note [Held streams]
// A stream hands work to its engine at once, unless it is held: a closed gate is at the front of
// its backlog, or work that queued behind one has not been handed over yet. Gates are held on the
// host because a stalled CUDA stream also blocks the first launch of a kernel and empty_cache().
// There is no thread per stream. Whoever opens a gate runs the backlog behind it.
#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "device/devices.h"

namespace anynpu {

class CaptureRecorder;
class Observer;
class Recorder;
class Stream;
struct Submitter;

// Closed until it is opened, then open for good.
class ANYNPU_API Gate {
 public:
  // `name` is what a stall reports. `opener` is the stream whose backlog will open it, if any.
  explicit Gate(std::string name, Stream* opener = nullptr)
      : name_(std::move(name)), opener_(opener) {}

  void open();
  bool is_open() const { return open_.load(std::memory_order_acquire); }
  // Set if it was opened by a wait that gave up.
  std::exception_ptr stall() const { return is_open() ? stall_ : nullptr; }
  // If the calling thread is running what stood behind such a gate, gives up on this one too.
  void share_stall();
  // Blocks the host until the gate, which has an opener, is open.
  void wait();
  // Like `is_open`, for a host that asks because it wants the results.
  bool poll();

  // If this holds for a thread that waits for work behind the gate, the gate opens at once.
  // Set it before the gate holds a stream.
  std::function<bool()> yields;

 private:
  friend class Stream;

  const std::string name_;
  Stream* const opener_;
  std::atomic<bool> open_ = false;
  std::exception_ptr stall_;
  std::vector<Stream*> waiting_;
};

// Streams live as long as the process, so a pointer to one is a stable handle.
class ANYNPU_API Stream {
 public:
  Stream(Placement where, c10::StreamId id, bool high_priority, c10::Stream engine_stream)
      : where(where), id(id), high_priority(high_priority), engine_stream(engine_stream) {}

  const Placement where;
  const c10::StreamId id;
  const bool high_priority;
  const c10::Stream engine_stream;

  c10::Stream unwrap() const { return c10::Stream(c10::Stream::UNSAFE, {kNpu, where.npu}, id); }

  // Work that a running task issues is part of that task. It is never queued or recorded.
  static bool in_task();
  // Whether work from the calling thread must be queued.
  bool is_held() const { return C10_UNLIKELY(held_) && !in_task(); }
  // What takes the calling thread's work in place of the engine, if anything.
  Recorder* recorder() const {
    return C10_UNLIKELY(recorder_) && !in_task() ? recorder_.load() : nullptr;
  }
  // Whoever must hear of the calling thread's work, on any stream.
  static Observer* observer() {
    return C10_UNLIKELY(observer_) && !in_task() ? observer_.load() : nullptr;
  }
  static void observe(Observer* observer) { observer_ = observer; }
  // Whether work must take the long way, as a task.
  bool defers() const { return is_held() || recorder() || observer(); }
  // The capture that this stream is part of, also inside a task.
  CaptureRecorder* capture() const { return capture_; }
  void divert_to(Recorder* recorder, CaptureRecorder* capture) {
    recorder_ = recorder;
    capture_ = capture;
  }
  // A stream of this one's own, which no user can select.
  Stream& companion() const;

  // Holds everything that comes later until `gate` opens.
  void hold_until(std::shared_ptr<Gate> gate);
  // Queues `work`, to run with this stream entered. See Note [Deferred failures].
  void enqueue(std::function<void()> work);
  // Calls `job` now, or in its turn if the stream is held. While it returns a gate, it is called
  // again when that opens, before anything else. It gets none of the caller's thread state.
  using Job = std::function<std::shared_ptr<Gate>()>;
  void run_in_turn(Job job);
  // Blocks the host until the backlog is with the engine.
  void flush();

  bool query();
  void synchronize();

 private:
  friend class Gate;

  // Either a gate or work.
  struct Step {
    std::shared_ptr<Gate> gate;
    std::function<void()> work;
    std::shared_ptr<Submitter> submitter;
  };

  static std::shared_ptr<Gate> blocker_of(Stream* stream, std::shared_ptr<Gate> gate);
  static void wait_until(const std::function<bool()>& done, Stream* stream, Gate* gate);
  static void open_yielding_gates(Stream* stream, Gate* gate);
  Step resumption(std::shared_ptr<Job> job);
  void push(Step step);
  void drain();

  static std::atomic<Observer*> observer_;
  std::atomic<bool> held_ = false;
  std::atomic<Recorder*> recorder_ = nullptr;
  std::atomic<CaptureRecorder*> capture_ = nullptr;
  std::optional<std::thread::id> drainer_;
  std::deque<Step> backlog_;
};

// While this lives, the calling thread's engine kernels and allocations go to `stream`.
class ANYNPU_API EnteredStream {
 public:
  explicit EnteredStream(const Stream& stream)
      : stream_(stream), previous_(engine().enter(stream.where, stream.engine_stream)) {}
  ~EnteredStream() { engine().leave(stream_.engine_stream, previous_); }
  EnteredStream(const EnteredStream&) = delete;

 private:
  const Stream& stream_;
  const Engine::Context previous_;
};

// While this lives, the calling thread is running a task of `stream`, which is current.
class ANYNPU_API InTask {
 public:
  explicit InTask(Stream& stream);
  ~InTask();
  InTask(const InTask&) = delete;

 private:
  const bool was_in_task_;
  const c10::DeviceIndex previous_device_;
  Stream& previous_stream_;
};

ANYNPU_API Stream& default_stream(c10::DeviceIndex index);
// The next of a fixed set of streams, in turn. A negative priority is high.
ANYNPU_API Stream& pooled_stream(c10::DeviceIndex index, int priority);
// Streams that the pools never hand out, for anynpu's own use.
constexpr int kReservedStreams = 7;
ANYNPU_API Stream& reserved_stream(c10::DeviceIndex index, int number);
ANYNPU_API Stream& current_stream(c10::DeviceIndex index);
ANYNPU_API void set_current_stream(Stream& stream);
ANYNPU_API Stream& stream_of(c10::Stream stream);
// Throws unless `handle` is the address of a stream of that device, or with -1, of any device.
ANYNPU_API Stream& stream_with_handle(int64_t index, const void* handle);
// The streams of every device that have been asked for so far.
std::vector<Stream*> streams_made();
ANYNPU_API void synchronize_device(c10::DeviceIndex index);

// How long a wait may see no progress before it gives up.
void set_stall_timeout(double seconds);

// Every long wait runs through this. The Python module makes it release the GIL.
extern ANYNPU_API void (*run_blocking)(const std::function<void()>& wait);
// A wait for a gate calls this now and then. The Python module makes it throw on Ctrl-C.
extern ANYNPU_API void (*check_interrupt)();

// For a mutex whose holder may need the GIL.
template <class Mutex>
std::unique_lock<Mutex> lock_patiently(Mutex& mutex) {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) run_blocking([&] { lock.lock(); });
  return lock;
}

}  // namespace anynpu
