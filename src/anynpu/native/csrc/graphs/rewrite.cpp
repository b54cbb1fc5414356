#include "graphs/rewrite.h"

namespace anynpu {
namespace {

// The task with its outputs as more inputs, which it writes.
Task writing_to(Task task, const Tensors& outputs) {
  size_t count = task.inputs.size();
  Task writer = task;
  task.inputs.clear();
  for (const at::Tensor& output : outputs) {
    writer.writes.push_back(writer.inputs.size());
    writer.inputs.push_back(output);
  }
  writer.bind = [task, count](const Tensors& both, const Tensors&) {
    return bind_task(task, {both.begin(), both.begin() + count},
                     {both.begin() + count, both.end()});
  };
  writer.run = [bind = writer.bind](Tensors both) {
    bind(both, {})();
    return Tensors();
  };
  writer.allocate_outputs = [] { return Tensors(); };
  return writer;
}

template <class Visit>
void for_each_storage(const Schedule& schedule, Visit visit) {
  for (const Step& step : schedule.steps) {
    std::shared_ptr<Piece> piece;
    if (auto* own = std::get_if<std::shared_ptr<Piece>>(&step)) piece = *own;
    if (auto* group = std::get_if<std::shared_ptr<Group>>(&step)) piece = (*group)->current();
    if (!piece) continue;
    for (const auto& launch : piece->launches) {
      for (const Tensors* tensors : {&launch->inputs, &launch->outputs}) {
        for (const at::Tensor& tensor : *tensors) {
          if (tensor.defined() && tensor.has_storage()) visit(tensor.storage());
        }
      }
    }
  }
}

}  // namespace

Operand::Operand(at::Tensor bound, c10::DeviceIndex device) : bound_(std::move(bound)) {
  const c10::Storage& storage = bound_.storage();
  std::shared_ptr<Allocation> allocation = allocation_of(storage);
  if (!allocation) {
    lasting_ = second_npu_storage(storage, device);
  } else if (auto held = allocation->backing.lock(); held && held->data() == storage.data()) {
    lasting_ = second_npu_storage(std::move(held), device);
  } else if (allocation->is_exposed) {
    lasting_ = weak_storage(storage, {kNpu, device});
  } else {
    transient_ = std::move(allocation);
  }
}

at::Tensor Operand::tensor(const std::optional<at::Tensor>& memory) const {
  TORCH_INTERNAL_ASSERT(memory.has_value() == bool(transient_));
  return alias_over(bound_, memory ? memory->storage() : lasting_);
}

void expose_to_foreign_aliases(const Schedule& schedule) {
  std::set<uintptr_t> foreign;
  for_each_storage(schedule, [&](const c10::Storage& storage) {
    if (!allocation_of(storage)) foreign.insert(uintptr_t(storage.data()));
  });
  for_each_storage(schedule, [&](const c10::Storage& storage) {
    auto start = uintptr_t(storage.data());
    auto inside = foreign.lower_bound(start);
    if (inside == foreign.end() || *inside >= start + storage.nbytes()) return;
    if (auto allocation = allocation_of(storage)) allocation->is_exposed = true;
  });
}

Rewrite::Rewrite(std::shared_ptr<Program> program, std::shared_ptr<EnginePool> pool)
    : program_(std::move(program)),
      capture_(std::make_shared<Capture>(current_stream(program_->device), std::move(pool),
                                         ErrorMode::kRelaxed)) {}

Tensors Rewrite::repeat(const Launch& launch, Tensors inputs, std::optional<Tensors> outputs) {
  Task task = launch.task;
  task.inputs = std::move(inputs);
  task.never_waits = true;  // it has been captured before
  if (outputs) task = writing_to(std::move(task), *outputs);
  return capture_->record(std::move(task), current_stream(program_->device), launch.draw);
}

void Rewrite::keep(Step step) {
  capture_->adopt(std::move(step));
}

void Rewrite::commit(std::function<void()> on_failure) {
  std::shared_ptr<Schedule> schedule = std::exchange(capture_, nullptr)->finish()->schedule();
  schedule->on_failure = std::move(on_failure);
  program_->install(std::move(schedule));
}

}  // namespace anynpu
