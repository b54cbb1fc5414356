// Note [Deferred failures]
// Queued work that throws has nobody to throw to, and neither has a kernel that meets a bad index.
// The failure is kept for the next wait of the thread that submitted the work. Another thread that
// waits for that work first gets it too, and takes nothing from the submitter.
//
// A device-side assert would end the CUDA context. So a kernel reports a *fault* by writing to a
// slot in host memory, and waits look at the slots. A slot tells whose the kernel was, but not its
// stream, so any wait counts as one for that work. A wait looks only once it is over, or kernels
// that were still to run would leave their faults to the next one.
#pragma once

#include <ATen/core/Tensor.h>

#include "device/streams.h"

namespace anynpu {

// A thread, as one who submits work.
struct Submitter {
  // The stream of its last replay, until it has waited for that.
  std::atomic<const Stream*> replaying_on = nullptr;
};

// The calling thread, or whoever it is acting for.
ANYNPU_API const std::shared_ptr<Submitter>& submitter();
// Stands for each thread that has a replay under way. Captured kernels are submitted by it.
const std::shared_ptr<Submitter>& replayers();

class ActingFor {
 public:
  explicit ActingFor(std::shared_ptr<Submitter> other);
  ~ActingFor();
  ActingFor(const ActingFor&) = delete;

 private:
  std::shared_ptr<Submitter> previous_;
};

// Gives an error that can be thrown twice. The Python module supplies it, since pybind11's cannot.
extern ANYNPU_API std::exception_ptr (*make_repeatable)(std::exception_ptr error);

void defer_failure(std::exception_ptr failure, const Stream& stream);
// `waiter` follows the work of `stream`, so it inherits that work's failures.
void spread_failures(const Stream& stream, const Stream& waiter);
// Throws, once, a failure of the caller's or of `stream`. New faults count only if the awaited work
// `is_over`.
void report_failure(const Stream& stream, bool is_over);
// The same, after the engine has finished the stream's work.
void conclude_wait(const Stream& stream);

// Two int64 that a kernel sets to a bad value, and to a limit that is not negative.
// They take the places of {value} and {limit} in `message`.
ANYNPU_API volatile int64_t* fault_address(const std::string& message);
ANYNPU_API at::Tensor fault_slot(const std::string& message, c10::Device device);
// Defines anynpu::report_fault, which does the same for code that is made of operators.
void register_fault_operator();

}  // namespace anynpu
