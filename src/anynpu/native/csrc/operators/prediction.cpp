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

const c10::IValue& argument_named(const c10::FunctionSchema& schema, const c10::Stack& arguments,
                                  std::string_view name) {
  return arguments[schema.argumentIndexWithName(name).value()];
}

// Whether the kernel keeps something for its backward pass that the meta kernel misdescribes.
bool keeps_private_state(const c10::FunctionSchema& schema, const c10::Stack& arguments) {
  const std::string& name = schema.name();
  auto argument = [&](std::string_view which) { return argument_named(schema, arguments, which); };
  // Workspaces, whose size only the library knows.
  if (name == "aten::mkldnn_rnn_layer") return c10::GradMode::is_enabled();
  if (name == "aten::_cudnn_rnn") return argument("train").toBool();
  if (name == "aten::cudnn_batch_norm") {
    return argument("training").toBool() && !argument("input").toTensor().is_contiguous();
  }
  // A seed, which has to be on the host.
  bool efficient_attention = name == "aten::_scaled_dot_product_efficient_attention" ||
                             name == "aten::_efficient_attention_forward";
  return efficient_attention && argument("dropout_p").toDouble() != 0;
}

// Meta kernels answer for CUDA. These answer for the device of their arguments, and read no data.
bool asks_for_device(const c10::FunctionSchema& schema) {
  return schema.name() == "aten::_embedding_bag" ||
         schema.name() == "aten::_embedding_bag_forward_only";
}

// Outside training, CUDA's batch norm returns the running statistics and the CPU's returns none.
void drop_unsaved_statistics(const c10::FunctionSchema& schema, const c10::Stack& arguments,
                             c10::Stack& results) {
  const std::string& name = schema.name();
  bool batch_norm = name == "aten::native_batch_norm" ||
                    name.starts_with("aten::_native_batch_norm_legit") ||
                    name == "aten::_batch_norm_no_update";
  if (!batch_norm || engine().type != c10::kCPU) return;
  std::optional<int> training = schema.argumentIndexWithName("training");
  if (training && arguments[*training].toBool()) return;
  for (int statistic : {1, 2}) results[statistic].toTensor().resize_({0});
}

}  // namespace

std::optional<c10::Stack> predict_results(const c10::OperatorHandle& op, const Signature& signature,
                                          const c10::Stack& arguments, c10::DeviceIndex index) {
  const c10::FunctionSchema& schema = op.schema();
  if (returns_only_numbers(schema) || !all_dense(arguments) ||
      keeps_private_state(schema, arguments)) {
    return std::nullopt;
  }

  c10::Stack meta_arguments = arguments;
  auto describe = asks_for_device(schema) ? &stand_in : &to_meta;
  for (c10::IValue& argument : meta_arguments) replace_tensors(argument, describe);
  if (signature.device >= 0) meta_arguments[signature.device] = c10::Device(c10::kMeta);
  if (signature.generator >= 0) meta_arguments[signature.generator] = c10::IValue();
  c10::Stack results = meta_arguments;
  try {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &results);
  } catch (const std::exception&) {
    return std::nullopt;  // the engine's kernel will succeed, or say what is wrong
  }
  if (!all_dense(results)) return std::nullopt;
  drop_unsaved_statistics(schema, arguments, results);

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
