#include "graphs/launch.h"

namespace anynpu {

using at::Tensor;

LaunchBuilder::LaunchBuilder(const Task& task, const EnginePool* pool) : pool_(pool) {
  for (const Tensor& input : task.inputs) {
    bool by_value = input.defined() && input.is_cpu() && !task.shares_host_inputs;
    inputs_.push_back(by_value ? input.detach().clone() : bound(input));
  }
  for (size_t position : task.writes) written_.push_back(task.inputs[position]);
  for (size_t written = 0; written < std::min(written_.size(), kMostWrittenArguments); ++written) {
    for (size_t position = 0; position < inputs_.size(); ++position) {
      if (task.inputs[position].is_same(written_[written])) repeats_.push_back({position, written});
    }
  }
}

Tensor LaunchBuilder::bound(const Tensor& tensor) const {
  if (!tensor.defined()) return tensor;
  if (!is_npu(tensor)) return tensor.variable_data();
  if (!pool_ || graph_pool_of(tensor.storage()).get() != pool_) return Crossing().read(tensor);
  c10::Device device = placement(tensor.device().index()).device;
  const c10::Storage& storage = tensor.storage();
  return alias_over(tensor, c10::Storage({}, storage.nbytes(), {storage.data_ptr().get(), device}));
}

std::shared_ptr<Launch> LaunchBuilder::finish(const Task& task, const Tensors& outputs) {
  for (size_t i = 0; i < written_.size(); ++i) {
    if (is_npu(written_[i])) written_[i].storage().mutable_data();  // ends copy-on-write sharing
    inputs_[task.writes[i]] = bound(written_[i]);
  }
  // Kernels tell in-place work by getting the same tensor twice.
  for (auto [position, written] : repeats_) inputs_[position] = inputs_[task.writes[written]];
  Tensors promised;
  for (const Tensor& output : outputs) promised.push_back(bound(output));
  std::function<void()> run = task.bind ? task.bind(inputs_, promised) : nullptr;
  if (!run) run = delivering(task, inputs_, promised);
  return std::make_shared<Launch>(Launch{task.name, task.is_copy, task.randomness, DrawSlot{},
                                         std::move(inputs_), std::move(promised), std::move(run)});
}

Tensors promise_outputs(const Task& task, const char* where) {
  std::optional<Tensors> outputs;
  if (task.allocate_outputs) outputs = task.allocate_outputs();
  TORCH_CHECK(outputs, task.name, " makes the host wait for the device, or has results whose ",
              "shapes are unknown until it runs. That is not permitted ", where, ".");
  return std::move(*outputs);
}

}  // namespace anynpu
