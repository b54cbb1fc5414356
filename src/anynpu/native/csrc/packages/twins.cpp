#include "packages/twins.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "device/retag.h"

namespace anynpu::packages {
namespace {

thread_local std::string twin_failure;

c10::OperatorName operator_name(const std::string& name) {
  size_t dot = name.find('.');
  return {name.substr(0, dot), dot == std::string::npos ? "" : name.substr(dot + 1)};
}

c10::OperatorHandle find_original(const c10::OperatorName& name) {
  auto op = c10::Dispatcher::singleton().findSchema(name);
  TORCH_CHECK(op, "This npu package calls the operator ", name,
              ", which is not registered in this process. If it is written in Python, as ",
              "torch_npu's operators are, the package needs Python: import the operator's module, ",
              "then load the package there. If it is written in C++, load its library first.");
  return *op;
}

// Replaces the tensors and devices in `value`.
template <class Replace>
void replace_placed(c10::IValue& value, const Replace& replace) {
  if (value.isTensor() || value.isDevice()) {
    value = replace(value);
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      if (c10::IValue each = list.get(i); each.isTensor()) list.set(i, replace(each));
    }
    value = std::move(list);
  }
}

class TwinKernel final : public c10::OperatorKernel {
 public:
  explicit TwinKernel(const AnynpuTwin& twin)
      : original_(operator_name(twin.original)), places_(twin.places) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, c10::Stack* stack) const {
    try {
      call(*stack);
    } catch (const std::exception& error) {
      twin_failure = c10::str(original_, ": ", message_of(error));
      throw;
    }
  }

 private:
  void call(c10::Stack& stack) const {
    c10::Device device(kNpu, current_device());
    Crossing crossing;
    size_t seen = 0;
    for (c10::IValue& argument : stack) {
      replace_placed(argument, [&](const c10::IValue& value) -> c10::IValue {
        TORCH_CHECK(seen < places_.size(), "it has more tensors than when it was compiled");
        bool on_npu = places_[seen++] == 'n';
        if (value.isDevice()) return on_npu ? device : c10::Device(c10::kCPU);
        return on_npu ? crossing.result(value.toTensor(), device.index()) : value.toTensor();
      });
    }
    // Python may have defined it anew since the package was loaded.
    find_original(original_).callBoxed(stack);
    for (c10::IValue& result : stack) {
      replace_placed(result, [&](const c10::IValue& value) {
        return value.isTensor() ? crossing.read(value.toTensor()) : value;
      });
    }
  }

  const c10::OperatorName original_;
  const std::string places_;
};

}  // namespace

void define_twins(const AnynpuModel& model) {
  static std::mutex mutex;
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;
  auto& dispatcher = c10::Dispatcher::singleton();
  auto lock = lock_patiently(mutex);
  for (const AnynpuTwin& twin : c10::ArrayRef(model.twins, model.twin_count)) {
    c10::OperatorHandle original = find_original(operator_name(twin.original));
    c10::OperatorName name = operator_name(twin.name);
    if (dispatcher.findSchema(name)) continue;
    registrations.push_back(
        dispatcher.registerDef(original.schema().cloneWithName(name.name, ""), "anynpu"));
    registrations.push_back(dispatcher.registerImpl(
        name, c10::DispatchKey::CompositeExplicitAutograd,
        c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<TwinKernel>(twin)), std::nullopt,
        nullptr, "anynpu"));
  }
}

std::string take_twin_failure() {
  return std::exchange(twin_failure, {});
}

std::string message_of(const std::exception& error) {
  auto* own = dynamic_cast<const c10::Error*>(&error);
  return own ? own->what_without_backtrace() : error.what();
}

}  // namespace anynpu::packages
