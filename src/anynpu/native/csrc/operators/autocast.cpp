// npu follows CUDA's autocast policy on both engines, so a program gets the same dtypes on each.
// The lists are PyTorch's. The kernels are boxed because its typed ones take a minute to compile.
#include <ATen/autocast_mode.h>

#include <span>

#include "device/retag.h"
#include "library.h"
#include "operators/registration.h"
#include "operators/signature.h"

namespace anynpu {
namespace {

using at::Tensor;
using Arguments = std::span<c10::IValue>;
using Policy = void (*)(const c10::FunctionSchema&, Arguments);

void cast(Arguments arguments, c10::ScalarType dtype) {
  for (c10::IValue& argument : arguments) {
    replace_tensors(argument, [&](const Tensor& tensor) {
      return at::autocast::cached_cast(dtype, tensor, kNpu);
    });
  }
}

void lower_precision(const c10::FunctionSchema&, Arguments arguments) {
  cast(arguments, at::autocast::get_autocast_dtype(kNpu));
}

void full_precision(const c10::FunctionSchema&, Arguments arguments) {
  cast(arguments, at::kFloat);
}

void full_precision_result(const c10::FunctionSchema& schema, Arguments arguments) {
  c10::IValue& dtype = arguments[schema.argumentIndexWithName("dtype").value()];
  if (dtype.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), kNpu))
    dtype = at::kFloat;
}

void widest_input(const c10::FunctionSchema&, Arguments arguments) {
  c10::ScalarType widest = at::autocast::get_autocast_dtype(kNpu);
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const Tensor& tensor) {
      if (tensor.defined()) widest = at::autocast::prioritize(widest, tensor, kNpu);
    });
  }
  cast(arguments, widest);
}

void unsafe(const c10::FunctionSchema&, Arguments) {
  TORCH_CHECK(
      false,
      "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
      "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, without the sigmoid.");
}

template <Policy policy>
void with_policy(const c10::OperatorHandle& op, c10::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  size_t count = op.schema().arguments().size();
  policy(op.schema(), {stack->data() + stack->size() - count, count});
  op.callBoxed(stack);
}

template <Policy policy>
void apply(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&with_policy<policy>>());
  }
}

}  // namespace

#define OPERATOR_NAME(name, ...) #name __VA_OPT__("." #__VA_ARGS__),

void register_autocast_kernels() {
  auto key = c10::DispatchKey::AutocastPrivateUse1;
  register_fallback(key, torch::CppFunction::makeFallthrough());
  auto& library = aten_library(key);
  apply<lower_precision>(library, {AT_FORALL_LOWER_PRECISION_FP(OPERATOR_NAME)});
  // CUDA casts for these inside its cuDNN operator.
  apply<lower_precision>(library,
                         {"lstm.input", "lstm.data", "gru.input", "gru.data", "rnn_tanh.input",
                          "rnn_tanh.data", "rnn_relu.input", "rnn_relu.data"});
  apply<full_precision>(library,
                        {AT_FORALL_FP32(OPERATOR_NAME) "norm.Scalar", "norm.ScalarOpt_dim"});
  apply<full_precision_result>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(OPERATOR_NAME)});
  apply<widest_input>(library, {AT_FORALL_PROMOTE(OPERATOR_NAME)});
  apply<unsafe>(library, {"binary_cross_entropy"});
}

}  // namespace anynpu
