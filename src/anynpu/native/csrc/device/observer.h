// What strict mode is told about the order of work. See anynpu/strict.
#pragma once

#include <ATen/core/Tensor.h>

#include "device/streams.h"

namespace anynpu {

struct Task;

// Hears of work as the host submits it, and never of what a running task does. It may throw.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void before(const Task& task, const Stream& stream) = 0;
  virtual void after(const std::string& task, const Stream& stream,
                     c10::ArrayRef<at::Tensor> outputs) = 0;
  virtual void allocated(const void* data, size_t bytes, const Stream& stream) = 0;
  virtual void stream_recorded(const void* data, const Stream& stream) = 0;
  virtual void event_recorded(const void* event, const Stream& stream) = 0;
  virtual void stream_waited(const void* event, const Stream& stream) = 0;
  // The host has seen that these are complete.
  virtual void event_finished(const void* event) = 0;
  virtual void stream_finished(const Stream& stream) = 0;
};

}  // namespace anynpu
