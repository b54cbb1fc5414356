#include "operators/prediction.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include "device/retag.h"

namespace anynpu {
namespace {

using at::Tensor;

bool is_dense(const Tensor& tensor) {
  return !tensor.defined() || (tensor.layout() == c10::kStrided && !tensor.is_nested());
}

bool all_dense(const c10::Stack& values) {
  bool dense = true;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const Tensor& tensor) { dense &= is_dense(tensor); });
  }
  return dense;
}

Tensor to_meta(const Tensor& tensor) {
  if (!is_npu(tensor)) return tensor;
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

Tensor allocate_like(const Tensor& meta, c10::DeviceIndex index) {
  if (!meta.defined()) return meta;
  return at::empty_strided(meta.sizes(), meta.strides(),
                           meta.options().device(c10::Device(kNpu, index)));
}

// Gives the tensors in `value` the shapes that the meta kernel gave those in `meta`.
void resize_like(const c10::IValue& value, const c10::IValue& meta) {
  std::vector<Tensor> shapes;
  for_each_tensor(meta, [&](const Tensor& shape) { shapes.push_back(shape); });
  auto shape = shapes.begin();
  for_each_tensor(value, [&](const Tensor& tensor) {
    if (tensor.defined() && tensor.sizes() != shape->sizes()) tensor.resize_(shape->sizes());
    ++shape;
  });
}

bool returns_only_numbers(const c10::FunctionSchema& schema) {
  return !schema.returns().empty() &&
         std::ranges::none_of(schema.returns(), [](const auto& result) {
           return result.type()->isSubtypeOf(*c10::TensorType::get()) ||
                  result.type()->isSubtypeOf(*c10::ListType::ofTensors());
         });
}

}  // namespace

std::optional<c10::Stack> predict_results(const c10::OperatorHandle& op, const Signature& signature,
                                          const c10::Stack& arguments, c10::DeviceIndex index) {
  if (returns_only_numbers(op.schema()) || !all_dense(arguments)) return std::nullopt;

  c10::Stack meta_arguments = arguments;
  for (c10::IValue& argument : meta_arguments) replace_tensors(argument, to_meta);
  if (signature.device >= 0) meta_arguments[signature.device] = c10::Device(c10::kMeta);
  if (signature.generator >= 0) meta_arguments[signature.generator] = c10::IValue();
  c10::Stack results = meta_arguments;
  try {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &results);
  } catch (const std::exception&) {
    return std::nullopt;  // the engine's kernel will succeed, or say what is wrong
  }
  if (!all_dense(results)) return std::nullopt;

  for (size_t i = 0; i < arguments.size(); ++i) {
    if (signature.arguments[i].written) resize_like(arguments[i], meta_arguments[i]);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (signature.returned_arguments[i] >= 0) continue;
    replace_tensors(results[i], [&](const Tensor& meta) { return allocate_like(meta, index); });
  }
  return results;
}

}  // namespace anynpu
