#include "operators/signature.h"

#include <set>

namespace anynpu {
namespace {

// Operator and argument. Any 0-dimensional tensor that is only read may be on the host as well.
const std::set<std::pair<std::string_view, std::string_view>> kHostArguments = {
    {"aten::index", "indices"},
    {"aten::_unsafe_index", "indices"},
    {"aten::index_put", "indices"},
    {"aten::index_put_", "indices"},
    {"aten::_index_put_impl_", "indices"},
    {"aten::_unsafe_index_put", "indices"},
    {"aten::_ctc_loss", "input_lengths"},
    {"aten::_ctc_loss", "target_lengths"},
    {"aten::_ctc_loss_backward", "input_lengths"},
    {"aten::_ctc_loss_backward", "target_lengths"},
    {"aten::_foreach_addcdiv", "scalars"},
    {"aten::_foreach_addcdiv_", "scalars"},
    {"aten::_foreach_addcmul", "scalars"},
    {"aten::_foreach_addcmul_", "scalars"},
    {"aten::_fused_adagrad_", "lr"},
    {"aten::_fused_adam_", "lr"},
    {"aten::_fused_adamw_", "lr"},
    {"aten::_fused_sgd_", "lr"},
    {"aten::_nested_from_padded", "cpu_nested_shape_example"},
    {"aten::_nested_tensor_from_mask", "mask"},
    {"aten::_nested_tensor_from_mask_left_aligned", "mask"},
};

// Of an optional argument, that of its value.
c10::TypeKind kind_of(const c10::Argument& argument) {
  auto* optional = argument.type()->castRaw<c10::OptionalType>();
  return (optional ? optional->getElementType() : argument.type())->kind();
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

}  // namespace

// Operators outside aten make one at each call.
Signature::Signature(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  bool is_aten = name.starts_with("aten::");
  arguments.reserve(schema.arguments().size());
  for (const c10::Argument& argument : schema.arguments()) {
    int position = arguments.size();
    std::string_view called = argument.name();
    arguments.push_back({is_written(argument), is_aten && kHostArguments.contains({name, called})});
    c10::TypeKind kind = kind_of(argument);
    if (kind == c10::TypeKind::DeviceObjType) device = position;
    if (kind == c10::TypeKind::GeneratorType) generator = position;
    if (called == "dropout_p" || called == "dropout") dropout = position;
  }
  for (const c10::Argument& result : schema.returns()) {
    int& returned = returned_arguments.emplace_back(-1);
    for (size_t i = 0; i < arguments.size() && is_written(result); ++i) {
      const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
      if (alias && alias->beforeSets() == result.alias_info()->beforeSets()) returned = i;
    }
  }
  // Attention's backward carries the tag, but only replays the seed that its forward saved.
  draws_by_default =
      generator < 0 && op.hasTag(at::Tag::nondeterministic_seeded) && !name.ends_with("_backward");
  reads_back = op.hasTag(at::Tag::data_dependent_output) || name == "aten::_linalg_check_errors";
  is_foreach = name.starts_with("aten::_foreach_");
  looks_at_requires_grad = name == "aten::_sparse_mm_reduce_impl";
}

bool returns_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  });
}

bool takes_device(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.arguments(), [](const c10::Argument& argument) {
    return kind_of(argument) == c10::TypeKind::DeviceObjType;
  });
}

}  // namespace anynpu
