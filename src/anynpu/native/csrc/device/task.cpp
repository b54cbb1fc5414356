#include "device/task.h"

#include <c10/core/InferenceMode.h>

#include <list>

#include "device/events.h"
#include "device/random.h"

namespace anynpu {
namespace {

using at::Tensor;

// What is settled when a task is submitted, however much later it runs.
struct Launch {
  Stream& stream;
  std::vector<Stream*> other_streams;
  std::function<Tensors(Tensors)> run;
  Randomness randomness;
  Draw draw;

  Tensors operator()(Tensors inputs) const {
    std::list<EnteredStream> other_devices;
    for (Stream* other : other_streams) {
      if (other->where.device != stream.where.device) other_devices.emplace_back(*other);
    }
    TaskScope scope(stream);
    std::optional<RandomScope> random;
    if (randomness != Randomness::kNone) {
      random.emplace(stream.where.device, draw, randomness == Randomness::kEngineDefault);
    }
    return run(std::move(inputs));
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

Tensors run_now(Task& task, const Launch& launch) {
  Crossing crossing;
  Tensors outputs = crossing.finish([&] { return launch(cross(crossing, task)); });
  for (size_t i = 0; i < outputs.size(); ++i) {
    auto index = i < task.output_devices.size() ? task.output_devices[i] : launch.stream.where.npu;
    if (index != kOnHost) outputs[i] = crossing.result(std::move(outputs[i]), index);
  }
  return outputs;
}

// Copies what a task computed into the tensor that its caller was given beforehand.
void deliver(const Tensor& promised, const Tensor& computed) {
  if (!promised.defined() || !computed.defined() || computed.numel() == 0) return;
  TORCH_CHECK(promised.sizes() == computed.sizes(),
              "A queued npu task was to give a result of shape ", promised.sizes(), ", but gave ",
              computed.sizes());
  bool same_memory = promised.const_data_ptr() == computed.const_data_ptr();
  if (same_memory && promised.strides() == computed.strides()) return;
  promised.copy_(same_memory ? computed.clone() : computed);
}

void enqueue(Task& task, Launch launch, const Tensors& outputs) {
  for (Tensor& input : task.inputs) {
    if (input.defined() && input.is_cpu() && !task.shares_host_inputs) input = input.clone();
  }
  Crossing crossing;
  Tensors inputs = cross(crossing, task);
  Tensors promised;
  for (const Tensor& output : outputs) promised.push_back(crossing.read(output));

  Stream& stream = launch.stream;
  stream.enqueue([launch = std::move(launch), inputs, promised, writes = task.writes] {
    // Some kernels reallocate their `out`, and its address has been handed out by now.
    Tensors arguments = inputs;
    for (size_t position : writes) {
      Tensor movable = borrow(inputs[position]);
      for (Tensor& argument : arguments) {
        if (argument.is_same(inputs[position])) argument = movable;
      }
    }
    Tensors computed = launch(arguments);
    c10::InferenceMode untracked;
    for (size_t position : writes) deliver(inputs[position], arguments[position]);
    TORCH_CHECK(computed.size() == promised.size(), "A queued npu task was to give ",
                promised.size(), " results, but gave ", computed.size());
    for (size_t i = 0; i < promised.size(); ++i) deliver(promised[i], computed[i]);
  });
}

}  // namespace

Tensors submit(Task task) {
  Stream& stream = current_stream(task.device);
  std::vector<Stream*> others = other_streams_of(task, stream);
  bool random = task.randomness != Randomness::kNone;
  Launch launch{stream, others, std::move(task.run), task.randomness,
                random ? reserve_draw(stream.where.npu, std::nullopt) : Draw{}};

  for (Stream* other : others) wait_for_stream(stream, *other);
  std::optional<Tensors> outputs;
  if (stream.defers() && task.allocate_outputs) outputs = task.allocate_outputs();
  if (outputs) {
    enqueue(task, std::move(launch), *outputs);
  } else {
    if (stream.defers()) stream.flush();
    outputs = run_now(task, launch);
  }
  for (Stream* other : others) wait_for_stream(*other, stream);
  return std::move(*outputs);
}

}  // namespace anynpu
