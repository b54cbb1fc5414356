#include "operators/prediction.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include "device/retag.h"
#include "device/streams.h"

namespace anynpu {
namespace {

using at::Tensor;

constexpr std::array<int64_t, 1> kNothing = {0};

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

// The CPU keeps a norm's statistics in the dtype of its parameters, and none outside training.
void correct_statistics(const c10::Stack& arguments, bool saved, c10::Stack& results) {
  c10::ScalarType dtype = arguments[0].toTensor().scalar_type();
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const Tensor& tensor) {
      if (tensor.defined()) dtype = tensor.scalar_type();
    });
  }
  for (int position : {1, 2}) {
    const Tensor& statistic = results[position].toTensor();
    results[position] = Tensor(
        at::detail::empty_meta(saved ? statistic.sizes() : c10::IntArrayRef(kNothing), dtype));
  }
}

// The CPU leaves out the bag of each index when it can sum whole rows.
void correct_bags(const c10::FunctionSchema& schema, const c10::Stack& arguments,
                  c10::Stack& results) {
  constexpr int64_t kSum = 0, kMax = 2;
  auto argument = [&](std::string_view which) { return argument_named(schema, arguments, which); };
  Tensor table = argument("weight").toTensor();
  Tensor scales = argument("per_sample_weights").toOptional<Tensor>().value_or(Tensor());
  int64_t mode = argument("mode").toInt();
  bool sums_rows = mode == kSum && table.scalar_type() != c10::kDouble && table.stride(1) == 1 &&
                   argument("padding_idx").toInt() < 0 &&
                   (!scales.defined() || scales.stride(0) == 1);
  if (sums_rows) results[1].toTensor().resize_(kNothing);

  bool counts_bags = mode != kSum || schema.name() == "aten::_embedding_bag";
  int64_t bags = (counts_bags ? results[0] : argument("offsets")).toTensor().size(0);
  results[2].toTensor().resize_({bags});
  if (mode != kMax) results[3].toTensor().resize_({bags});
}

// Meta kernels answer for CUDA, and the CPU saves other things for some backward passes.
void correct_for_cpu(const c10::FunctionSchema& schema, const c10::Stack& arguments,
                     c10::Stack& results) {
  const std::string& name = schema.name();
  if (std::ranges::any_of(schema.arguments(), &c10::Argument::is_out)) return;
  if (name == "aten::native_batch_norm" || name == "aten::_native_batch_norm_legit") {
    correct_statistics(arguments, argument_named(schema, arguments, "training").toBool(), results);
  } else if (name == "aten::_native_batch_norm_legit_no_training" ||
             name == "aten::_batch_norm_no_update") {
    correct_statistics(arguments, /*saved=*/false, results);
  } else if (name == "aten::native_layer_norm" || name == "aten::native_group_norm" ||
             name == "aten::_batch_norm_with_update") {
    correct_statistics(arguments, /*saved=*/true, results);
  } else if (name == "aten::_embedding_bag" || name == "aten::_embedding_bag_forward_only") {
    correct_bags(schema, arguments, results);
  }
}

// The results of operators whose meta kernel is missing or wrong. Empty for all others.
std::vector<Tensor> results_by_rule(const c10::FunctionSchema& schema,
                                    const c10::Stack& arguments) {
  const std::string& name = schema.name();
  auto argument = [&](std::string_view which) { return argument_named(schema, arguments, which); };
  auto shaped = [&](c10::IntArrayRef sizes) {
    return Tensor(at::detail::empty_meta(sizes, arguments[0].toTensor().scalar_type()));
  };
  if (name == "aten::fractional_max_pool3d_backward" ||
      name == "aten::multi_margin_loss_backward" ||
      name == "aten::multilabel_margin_loss_backward") {
    return {shaped(argument("self").toTensor().sizes())};
  }
  if (name == "aten::geqrf") {
    std::vector<int64_t> sizes = argument("self").toTensor().sizes().vec();
    if (sizes.size() < 2) return {};
    std::swap(sizes.end()[-1], sizes.end()[-2]);
    Tensor by_columns = shaped(sizes).mT();
    sizes.end()[-2] = std::min(sizes.end()[-1], sizes.end()[-2]);
    sizes.pop_back();
    return {by_columns, shaped(sizes)};
  }
  if (name == "aten::histogram") {
    c10::IValue bins = argument("bins");
    int64_t count = bins.isTensor() ? bins.toTensor().numel() - 1 : bins.toInt();
    if (count > 0) return {shaped({count}), shaped({count + 1})};
  }
  bool batch_norm = name == "aten::native_batch_norm" || name == "aten::_native_batch_norm_legit";
  if (batch_norm && schema.arguments().back().is_out()) {
    const Tensor& input = arguments[0].toTensor();
    Tensor statistic = argument("save_mean").toTensor();
    if (argument("training").toBool() || engine().type != c10::kCPU) {
      statistic = shaped({input.size(1)});
    }
    return {input, statistic, statistic};
  }
  return {};
}

// Calls the meta kernel, or does what it would do.
c10::Stack call_on_meta(const c10::OperatorHandle& op, const Signature& signature,
                        const c10::Stack& arguments) {
  std::vector<Tensor> ruled = results_by_rule(op.schema(), arguments);
  if (ruled.empty()) {
    c10::Stack stack = arguments;
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
    return stack;
  }
  for (size_t i = 0; i < ruled.size(); ++i) {
    int out = signature.returned_arguments[i];
    if (out >= 0) resize_like(arguments[out], ruled[i]);
  }
  return {ruled.begin(), ruled.end()};
}

// Some meta kernels take a meta tensor for the CPU's.
void correct_for_cuda(const c10::FunctionSchema& schema, c10::Stack& results) {
  if (schema.name() == "aten::log_sigmoid_forward" && !schema.is_mutable()) {
    results[1].toTensor().resize_(kNothing);
  }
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
  for (c10::IValue& argument : meta_arguments) replace_tensors(argument, to_meta);
  if (signature.device >= 0) meta_arguments[signature.device] = c10::Device(c10::kMeta);
  if (signature.generator >= 0) meta_arguments[signature.generator] = c10::IValue();
  c10::Stack results;
  try {
    results = call_on_meta(op, signature, meta_arguments);
  } catch (const c10::NotImplementedError&) {
    return std::nullopt;
  } catch (const std::exception&) {
    // The engine's kernel will succeed, or say what is wrong. In a graph it gets no such chance.
    if (current_stream(index).recorder() && !op.hasTag(at::Tag::dynamic_output_shape)) throw;
    return std::nullopt;
  }
  if (!all_dense(results)) return std::nullopt;
  if (engine().type == c10::kCPU) {
    correct_for_cpu(schema, arguments, results);
  } else {
    correct_for_cuda(schema, results);
  }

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
