#include "engines/cpu/functions.h"

#include <ATen/Parallel.h>

namespace anynpu::cpu {
namespace {

constexpr size_t kFewPointers = 16, kMostPointers = 1024;

// A function ignores arguments past its own, since it is the caller that removes them.
template <size_t kCount>
std::function<void()> padded_call(uintptr_t function, std::vector<void*> pointers) {
  pointers.resize(kCount);
  return [function, pointers = std::move(pointers)] {
    [&]<size_t... kEach>(std::index_sequence<kEach...>) {
      reinterpret_cast<void (*)(decltype(void(kEach), static_cast<void*>(nullptr))...)>(function)(
          pointers[kEach]...);
    }(std::make_index_sequence<kCount>());
  };
}

std::function<void()> bound_call(const FunctionCall& call, const Tensors& tensors) {
  std::vector<void*> pointers;
  for (const auto& argument : call.second) {
    if (const auto* number = std::get_if<int64_t>(&argument)) {
      pointers.push_back(reinterpret_cast<void*>(*number));  // the two are passed alike
      continue;
    }
    auto [position, bytes] = std::get<Pointer>(argument);
    auto* first = static_cast<const char*>(tensors.at(position).const_data_ptr());
    pointers.push_back(const_cast<char*>(first) + bytes);
  }
  TORCH_CHECK(pointers.size() <= kMostPointers, "A kernel has ", pointers.size(), " arguments");
  auto pad =
      pointers.size() <= kFewPointers ? padded_call<kFewPointers> : padded_call<kMostPointers>;
  return pad(call.first, std::move(pointers));
}

}  // namespace

void submit_functions(std::string name, std::vector<FunctionCall> calls, Tensors tensors,
                      std::vector<size_t> writes) {
  Task task{tensors.at(0).device().index(), std::move(tensors), std::move(writes)};
  task.name = std::move(name);
  task.allocate_outputs = [] { return Tensors(); };
  task.bind = [calls = std::move(calls)](const Tensors& inputs, const Tensors&) {
    std::vector<std::function<void()>> bound;
    for (const FunctionCall& call : calls) bound.push_back(bound_call(call, inputs));
    return [bound = std::move(bound)] {
      at::internal::lazy_init_num_threads();
      for (const auto& call : bound) call();
    };
  };
  task.run = [bind = task.bind](Tensors inputs) {
    bind(inputs, {})();
    return Tensors();
  };
  submit(std::move(task));
}

}  // namespace anynpu::cpu
