// Note [Held streams]
// A stream hands work to its engine at once, unless it is held: a closed gate is at the front of
// its backlog, or work that queued behind one has not been handed over yet. Gates are held on the
// host because a stalled CUDA stream also blocks the first launch of a kernel and empty_cache().
// There is no thread per stream. Whoever opens a gate runs the backlog behind it.
//
// Queued work that throws has nobody to throw to, and its results may have reached any stream. So
// every stream defers until the next wait on any of them has reported the failure.
#pragma once

#include <deque>
#include <functional>
#include <thread>

#include "device/devices.h"

namespace anynpu {

class Stream;

// Closed until it is opened, then open for good.
class ANYNPU_API Gate {
 public:
  // `name` is what a stall reports. `opener` is the stream whose backlog will open it, if any.
  explicit Gate(std::string name, Stream* opener = nullptr)
      : name_(std::move(name)), opener_(opener) {}

  void open();
  bool is_open() const { return open_.load(std::memory_order_acquire); }
  // Blocks the host until the gate is open.
  void wait();

 private:
  friend class Stream;

  const std::string name_;
  Stream* const opener_;
  std::atomic<bool> open_ = false;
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

  // Whether work from the calling thread must be queued. Work issued by a running task is part of
  // that task, and never is.
  bool defers() const { return C10_UNLIKELY(held_ || failed_) && !in_task(); }

  // Holds everything that comes later until `gate` opens.
  void hold_until(std::shared_ptr<Gate> gate);
  // Queues `work`, to run with this stream entered. If it throws, the next wait reports that.
  void enqueue(std::function<void()> work);
  // Blocks the host until the backlog is with the engine.
  void flush();

  bool query();
  void synchronize();

  // Throws, once, what queued work has thrown.
  static void report_failure();

 private:
  friend class Gate;

  // One of the two is set.
  struct Step {
    std::shared_ptr<Gate> gate;
    std::function<void()> work;
  };

  static bool in_task();
  static std::shared_ptr<Gate> blocker_of(Stream* stream, std::shared_ptr<Gate> gate);
  static void wait_until(const std::function<bool()>& done, Stream* stream, Gate* gate);
  void push(Step step);
  void drain();

  static std::atomic<bool> failed_;
  std::atomic<bool> held_ = false;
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

ANYNPU_API Stream& default_stream(c10::DeviceIndex index);
// The next of a fixed set of streams, in turn. A negative priority is high.
ANYNPU_API Stream& pooled_stream(c10::DeviceIndex index, int priority);
ANYNPU_API Stream& current_stream(c10::DeviceIndex index);
ANYNPU_API void set_current_stream(Stream& stream);
ANYNPU_API Stream& stream_of(c10::Stream stream);
ANYNPU_API void synchronize_device(c10::DeviceIndex index);

// How long a wait may see no progress before it gives up.
void set_stall_timeout(double seconds);

// Every long wait runs through this. The Python module makes it release the GIL.
extern ANYNPU_API void (*run_blocking)(const std::function<void()>& wait);

}  // namespace anynpu
