#include "device/task.h"

#include <c10/core/InferenceMode.h>

#include <list>

#include "device/events.h"
#include "device/observer.h"

namespace anynpu {
namespace {

using at::Tensor;

// What is settled when a task is submitted, however much later it runs.
struct Submission {
  Stream& stream;
  std::vector<Stream*> other_streams;
  Randomness randomness;
  Draw draw;

  template <class Run>
  auto within(Run&& run) const {
    std::list<EnteredStream> other_devices;
    for (Stream* other : other_streams) {
      if (other->where.device != stream.where.device) other_devices.emplace_back(*other);
    }
    TaskScope scope(stream);
    std::optional<RandomScope> random;
    if (randomness != Randomness::kNone) random.emplace(stream.where.device, draw, randomness);
    return run();
  }
};

std::vector<Stream*> other_streams_of(const Task& task, Stream& own) {
  std::vector<Stream*> others;
  auto add = [&](c10::DeviceIndex index) {
    if (index == kOnHost || index == own.where.npu) return;
    Stream* stream = &current_stream(index);
    if (!std::count(others.begin(), others.end(), stream)) others.push_back(stream);
  };
  for (const Tensor& input : task.inputs) {
    if (is_npu(input)) add(input.device().index());
  }
  for (c10::DeviceIndex index : task.output_devices) add(index);
  return others;
}

Tensors cross(Crossing& crossing, Task& task) {
  Tensors aliases(task.inputs.size());
  for (size_t position : task.writes) {
    aliases.at(position) = crossing.write(task.inputs.at(position));
  }
  for (size_t i = 0; i < aliases.size(); ++i) {
    if (!aliases[i].defined()) aliases[i] = crossing.read(task.inputs[i]);
  }
  task.inputs.clear();
  return aliases;
}

// Copies what a task computed into the tensor that its caller was given beforehand.
void deliver(Tensor promised, Tensor computed) {
  if (!promised.defined()) return;
  // A kernel leaves out a result that nobody asked for, and a gradient that is zero.
  if (!computed.defined()) return void(promised.zero_());
  if (promised.numel() == 0 && computed.numel() == 0) return;
  TORCH_CHECK(promised.sizes() == computed.sizes(),
              "A queued npu task was to give a result of shape ", promised.sizes(), ", but gave ",
              computed.sizes());
  bool same_memory = promised.const_data_ptr() == computed.const_data_ptr();
  if (same_memory && promised.strides() == computed.strides()) return;
  for (int64_t dim = 0; dim < promised.dim(); ++dim) {
    if (promised.stride(dim) != 0) continue;
    promised = promised.narrow(dim, 0, 1);  // copy_ refuses an expanded tensor
    computed = computed.narrow(dim, 0, 1);
  }
  promised.copy_(same_memory ? computed.clone() : computed);
}

void enqueue(Task& task, Submission submission, const Tensors& outputs) {
  for (Tensor& input : task.inputs) {
    if (input.defined() && input.is_cpu() && !task.shares_host_inputs) input = input.clone();
  }
  Crossing crossing;
  Tensors inputs = cross(crossing, task);
  Tensors promised;
  for (const Tensor& output : outputs) promised.push_back(crossing.read(output));
  submission.stream.enqueue(
      [submission, run = delivering(task, inputs, promised)] { submission.within(run); });
}

Tensors hand_over(Task&& task, Stream& stream, const std::vector<Stream*>& others) {
  if (Recorder* recorder = stream.recorder()) return recorder->record(std::move(task), stream);
  bool random = task.randomness != Randomness::kNone;
  Submission submission{stream, others, task.randomness,
                        random ? reserve_draw(stream.where.npu, task.generator) : Draw{}};
  if (stream.is_held()) {
    if (auto outputs = task.allocate_outputs ? task.allocate_outputs() : std::nullopt) {
      enqueue(task, std::move(submission), *outputs);
      return std::move(*outputs);
    }
    stream.flush();
  }
  return submission.within([&] { return run_now(task, stream); });
}

Tensors observed(Observer& observer, Task&& task, Stream& stream,
                 const std::vector<Stream*>& others) {
  observer.before(task, stream);
  // An empty `out` gets its memory from the kernel, as a result does.
  Tensors made;
  for (size_t position : task.writes) {
    const Tensor& out = task.inputs.at(position);
    if (out.defined() && out.numel() == 0) made.push_back(out);
  }
  std::string name = task.name;
  Tensors outputs = hand_over(std::move(task), stream, others);
  made.insert(made.end(), outputs.begin(), outputs.end());
  observer.after(name, stream, made);
  return outputs;
}

}  // namespace

Tensors run_now(Task& task, const Stream& stream) {
  Crossing crossing;
  Tensors outputs = crossing.finish([&] { return task.run(cross(crossing, task)); });
  for (size_t i = 0; i < outputs.size(); ++i) {
    auto index = i < task.output_devices.size() ? task.output_devices[i] : stream.where.npu;
    if (index != kOnHost) outputs[i] = crossing.result(std::move(outputs[i]), index);
  }
  return outputs;
}

std::function<void()> delivering(const Task& task, Tensors inputs, Tensors promised) {
  return [run = task.run, writes = task.writes, inputs = std::move(inputs),
          promised = std::move(promised)] {
    // Some kernels reallocate their `out`, and its address has been handed out by now.
    Tensors arguments = inputs;
    for (size_t position : writes) {
      Tensor movable = borrow(inputs[position]);
      for (Tensor& argument : arguments) {
        if (argument.is_same(inputs[position])) argument = movable;
      }
    }
    Tensors computed = run(arguments);
    c10::InferenceMode untracked;
    for (size_t position : writes) deliver(inputs[position], arguments[position]);
    TORCH_CHECK(computed.size() == promised.size(), "A queued npu task was to give ",
                promised.size(), " results, but gave ", computed.size());
    for (size_t i = 0; i < promised.size(); ++i) deliver(promised[i], computed[i]);
  };
}

Tensors submit(Task task) {
  Stream& stream = current_stream(task.device);
  std::vector<Stream*> others = other_streams_of(task, stream);
  for (Stream* other : others) {
    TORCH_CHECK(!stream.recorder() && !other->recorder(), task.name,
                " uses npu:", int(stream.where.npu), " and npu:", int(other->where.npu),
                ", but an NPU graph holds the work of one device.");
  }
  for (Stream* other : others) wait_for_stream(stream, *other);
  Observer* observer = Stream::observer();
  Tensors outputs = observer ? observed(*observer, std::move(task), stream, others)
                             : hand_over(std::move(task), stream, others);
  for (Stream* other : others) wait_for_stream(*other, stream);
  return outputs;
}

}  // namespace anynpu
