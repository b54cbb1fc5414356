#include "packages/constants.h"

#include <ATen/EmptyTensor.h>

#include "packages/twins.h"

namespace anynpu::packages {
namespace {

Layout layout_of(const AnynpuConstant& constant) {
  size_t dims = constant.dims;
  return {c10::ScalarType(constant.dtype), {constant.sizes, dims}, {constant.strides, dims}};
}

// The container copies a whole storage, whatever part of it the tensor is.
bool fills_its_storage(const at::Tensor& tensor) {
  return tensor.storage().nbytes() ==
         at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size());
}

at::Tensor on_npu(const at::Tensor& tensor, c10::DeviceIndex index, std::shared_ptr<void> owner) {
  using Owners = std::pair<std::shared_ptr<void>, c10::Storage>;
  const c10::Storage& storage = tensor.storage();
  c10::DataPtr memory(storage.data_ptr().get(), new Owners(std::move(owner), storage),
                      [](void* owners) { delete static_cast<Owners*>(owners); }, {kNpu, index});
  return alias_over(tensor, c10::Storage({}, storage.nbytes(), std::move(memory)));
}

}  // namespace

void check_model_call(const char* message, const char* what) {
  if (C10_LIKELY(!message)) return;
  std::string cause = take_twin_failure();
  TORCH_CHECK(false, "The package failed to ", what, ": ", cause.empty() ? message : cause);
}

Constants::Constants(const AnynpuModel& model, void* container, Placement where)
    : model_(model), container_(container), where_(where), constants_(model.constant_count) {
  for (size_t i = 0; i < constants_.size(); ++i) {
    model.describe_constant(container, i, &constants_[i]);
    if (constants_[i].place == kAnynpuNone) continue;
    indices_.emplace(constants_[i].fqn, i);
    indices_[constants_[i].name] = i;
  }
  inactive_.has_value.resize(constants_.size());
  note_loaded();
}

void Constants::note_loaded() {
  std::vector<AtenTensorHandle> lent(constants_.size());
  check_model_call(model_.lend_constants(container_, false, lent.data()), "list its constants");
  active_ = {{lent.begin(), lent.end()}};
  note_change();
}

void Constants::note_change() {
  // The container copies on the engine's default stream, and may return before that is done.
  engine().synchronize(engine().default_stream(where_.device));
  bool folds = model_.traits & kAnynpuFoldsConstants;
  can_run_ = !first_missing(active_) && (active_.is_folded || !folds);
}

const AnynpuConstant* Constants::first_missing(const Buffer& buffer) const {
  for (size_t i = 0; i < constants_.size(); ++i) {
    if (constants_[i].place != kAnynpuNone && !buffer.has_value[i]) return &constants_[i];
  }
  return nullptr;
}

size_t Constants::index_of(std::string_view name) const {
  auto found = indices_.find(name);
  TORCH_CHECK(found != indices_.end(), "The package has no constant '", name, "'");
  return found->second;
}

Tensors Constants::engine_values(bool inactive) const {
  std::vector<AtenTensorHandle> lent(constants_.size());
  check_model_call(model_.lend_constants(container_, inactive, lent.data()), "list its constants");
  Tensors values(lent.size());
  for (size_t i = 0; i < lent.size(); ++i) {
    bool has_value = (inactive ? inactive_ : active_).has_value[i];
    if (has_value) values[i] = *reinterpret_cast<at::Tensor*>(lent[i]);
  }
  return values;
}

NamedTensors Constants::extract(bool inactive, std::shared_ptr<void> owner) const {
  Tensors values = engine_values(inactive);
  NamedTensors named;
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i].defined()) continue;
    named.emplace_back(constants_[i].fqn, constants_[i].place == kAnynpuOnNpu
                                              ? on_npu(values[i], where_.npu, owner)
                                              : values[i].clone());
  }
  return named;
}

void Constants::check_value(const AnynpuConstant& constant, const at::Tensor& value,
                            uint32_t options) const {
  std::string name = c10::str("The constant '", constant.fqn, "'");
  TORCH_CHECK(value.defined() && value.layout() == c10::kStrided && !value.is_nested(), name,
              " must be a dense tensor");
  bool on_host = constant.place == kAnynpuOnHost;
  c10::Device device = on_host ? c10::Device(c10::kCPU) : c10::Device(kNpu, where_.npu);
  TORCH_CHECK(value.is_cpu() ? on_host || (options & kAnynpuFromHost) : value.device() == device,
              name, " must be on ", device, ", but it is on ", value.device());
  Layout layout = layout_of(constant);
  TORCH_CHECK(value.scalar_type() == layout.dtype && value.sizes() == layout.sizes, name,
              " must have dtype ", layout.dtype, " and shape ", layout.sizes, ", but it has ",
              value.scalar_type(), " and ", value.sizes());
  TORCH_CHECK(!(options & kAnynpuUserManaged) || layout.suits(value), name,
              " is user-managed, so it must have strides ", layout.strides, ", but it has ",
              value.strides());
}

void Constants::update(const NamedTensors& given, uint32_t options, const Stream& stream) {
  bool inactive = options & kAnynpuInactive, user_managed = options & kAnynpuUserManaged;
  Tensors values(constants_.size());
  for (const auto& [name, value] : given) {
    size_t index = index_of(name);
    check_value(constants_[index], value, options);
    values[index] = Crossing().read(value);
  }

  Tensors active = inactive ? engine_values(false) : Tensors();
  std::vector<AOTInductorConstantMapEntry> entries;
  for (size_t i = 0; i < values.size(); ++i) {
    const AnynpuConstant& constant = constants_[i];
    at::Tensor& value = values[i];
    if (constant.place == kAnynpuNone) continue;
    // As in PyTorch, the inactive buffer inherits all that is not a parameter.
    bool inherited = !value.defined() && inactive && !constant.is_parameter;
    if (inherited) value = active[i];
    bool required = constant.is_parameter ? options & kAnynpuFullUpdate : inherited;
    TORCH_CHECK(value.defined() || !required, "Cannot find constants: the update lacks '",
                constant.fqn, "'");
    if (!value.defined()) continue;

    Layout layout = layout_of(constant);
    c10::Device device = constant.place == kAnynpuOnHost ? c10::kCPU : where_.device;
    bool as_it_is = user_managed ? !inherited
                                 : value.device().type() == device.type() && layout.suits(value) &&
                                       fills_its_storage(value);
    if (!as_it_is) value = layout.copy_of(value, device);
    entries.push_back({constant.name, reinterpret_cast<AtenTensorHandle>(&value)});
  }

  engine().synchronize(stream.engine_stream);
  check_model_call(
      model_.update(container_, entries.data(), entries.size(), inactive, user_managed),
      "update its constants");
  Buffer& updated = buffer(inactive);
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i].defined()) updated.has_value[i] = true;
  }
  updated.is_folded = false;
  note_change();
}

void Constants::load_blob(const uint8_t* blob) {
  const char* failure = model_.load_blob(container_, blob);
  note_loaded();
  check_model_call(failure, "load its weights");
}

void Constants::fold(bool inactive, const Stream& stream, AOTIProxyExecutorHandle proxy) {
  const AnynpuConstant* missing = first_missing(buffer(inactive));
  TORCH_CHECK(!missing, "The package has no value for its constant '", missing->fqn,
              "'. Give it one with load_constants or update_constant_buffer.");
  if (!(model_.traits & kAnynpuFoldsConstants)) return;
  void* native = engine().native_handle(stream.engine_stream);
  check_model_call(model_.fold(container_, inactive, native, proxy), "fold its constants");
  engine().synchronize(stream.engine_stream);  // runs on any stream will read the results
  buffer(inactive).is_folded = true;
  note_change();
}

void Constants::swap() {
  const AnynpuConstant* missing = first_missing(inactive_);
  TORCH_CHECK(!missing, "The package cannot swap its constants: the inactive buffer lacks '",
              missing->fqn, "'");
  check_model_call(model_.swap(container_), "swap its constants");
  std::swap(active_, inactive_);
  note_change();
}

void Constants::free_inactive() {
  check_model_call(model_.free_inactive(container_), "free its constants");
  inactive_ = {std::vector<bool>(constants_.size())};
}

}  // namespace anynpu::packages
