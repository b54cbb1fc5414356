#include "packages/constants.h"

#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/inductor/aoti_torch/tensor_converter.h>

#include "packages/twins.h"

namespace anynpu::packages {
namespace {

using at::Tensor;

Layout layout_of(const AnynpuConstant& constant) {
  size_t dims = constant.dims;
  return {c10::ScalarType(constant.dtype), {constant.sizes, dims}, {constant.strides, dims}};
}

bool is_folded(const AnynpuConstant& constant) {
  return constant.place == kAnynpuNone;
}

// The model's tensors over its weights do not own them. This one shares `memory`.
Tensor owning(const Tensor& tensor, c10::Device device, std::shared_ptr<void> memory) {
  const c10::Storage& storage = tensor.storage();
  auto release = [](void* owner) { delete static_cast<std::shared_ptr<void>*>(owner); };
  c10::DataPtr data(storage.data_ptr().get(), new auto(std::move(memory)), release, device);
  return alias_over(tensor, c10::Storage({}, storage.nbytes(), std::move(data)));
}

// Unlike clone(), it keeps strides that leave gaps or overlap, which the model's code relies on.
Tensor copy_of(const Tensor& value, const Layout& layout) {
  return value.is_mkldnn() ? value.clone() : layout.copy(layout.allocate(value.device()), value);
}

// Runs on any stream will read what was written.
void finish_writes(c10::DeviceIndex device) {
  engine().synchronize(current_stream(device).engine_stream);
}

}  // namespace

void check_model_call(const char* message, const char* what) {
  if (C10_LIKELY(!message)) return;
  std::string cause = take_twin_failure();
  TORCH_CHECK(false, "The package failed to ", what, ": ", cause.empty() ? message : cause);
}

Constants::Constants(const AnynpuModel& model, std::shared_ptr<void> container,
                     c10::DeviceIndex device)
    : model_(model),
      container_(std::move(container)),
      device_(device),
      constants_(model.constant_count),
      active_(model.constant_count),
      inactive_(model.constant_count) {
  for (size_t i = 0; i < constants_.size(); ++i) {
    model.describe_constant(container_.get(), i, &constants_[i]);
    indices_[constants_[i].name] = i;
    indices_.emplace(constants_[i].fqn, i);
  }
  load(nullptr);
}

c10::Device Constants::device_of(const AnynpuConstant& constant) const {
  return constant.place == kAnynpuOnHost ? c10::Device(c10::kCPU) : c10::Device(kNpu, device_);
}

const AnynpuConstant* Constants::first_missing(const Buffer& buffer) const {
  for (size_t i = 0; i < constants_.size(); ++i) {
    if (!is_folded(constants_[i]) && !buffer.values[i].defined()) return &constants_[i];
  }
  return nullptr;
}

void Constants::bind(const Buffer& buffer) {
  can_run_ = false;
  bound_.resize(constants_.size());
  std::vector<AtenTensorHandle> handles(bound_.size());
  for (size_t i = 0; i < bound_.size(); ++i) {
    bound_[i] = Crossing().read(buffer.values[i]);
    if (bound_[i].defined()) handles[i] = reinterpret_cast<AtenTensorHandle>(&bound_[i]);
  }
  check_model_call(model_.bind_constants(container_.get(), handles.data()), "take its constants");
  can_run_ =
      !first_missing(buffer) && (buffer.is_folded || !(model_.traits & kAnynpuFoldsConstants));
}

void Constants::load(const uint8_t* blob) {
  auto rebound = c10::make_scope_exit([this] { bind(active_); });
  std::vector<AtenTensorHandle> handles(constants_.size());
  void* weights = nullptr;
  check_model_call(model_.load_weights(container_.get(), blob, handles.data(), &weights),
                   "load its weights");
  // The model copies on the engine's default stream, and may return before that is done.
  engine().synchronize(default_stream(device_).engine_stream);
  std::shared_ptr<void> memory(weights, [&model = model_, container = container_](void* weights) {
    if (!is_in_bad_fork()) model.free_weights(container.get(), weights);
  });

  Buffer loaded(constants_.size());
  for (size_t i = 0; i < handles.size(); ++i) {
    if (!handles[i] || is_folded(constants_[i])) continue;
    const Tensor& value = *reinterpret_cast<Tensor*>(handles[i]);
    // Those of the host may be in other memory, which the next load frees.
    loaded.values[i] = constants_[i].place == kAnynpuOnHost
                           ? copy_of(value, layout_of(constants_[i]))
                           : owning(value, {kNpu, device_}, memory);
  }
  active_ = std::move(loaded);
}

c10::ArrayRef<AOTInductorConstantMapEntry> Constants::lend(bool inactive) {
  Buffer& from = buffer(inactive);
  from.lent.clear();
  for (size_t i = 0; i < constants_.size(); ++i) {
    if (is_folded(constants_[i]) || !from.values[i].defined()) continue;
    from.lent.push_back({constants_[i].fqn, reinterpret_cast<AtenTensorHandle>(&from.values[i])});
  }
  return from.lent;
}

void Constants::check_value(const AnynpuConstant& constant, const Tensor& value,
                            uint32_t options) const {
  std::string name = c10::str("The constant '", constant.fqn, "'");
  TORCH_CHECK(!is_folded(constant), name, " is folded from others, so it cannot be set");
  TORCH_CHECK(value.defined() && value.layout() == c10::kStrided && !value.is_nested(), name,
              " must be a dense tensor");
  c10::Device device = device_of(constant);
  TORCH_CHECK(
      value.is_cpu() ? device.is_cpu() || (options & kAnynpuFromHost) : value.device() == device,
      name, " must be on ", device, ", but it is on ", value.device());
  Layout layout = layout_of(constant);
  TORCH_CHECK(value.scalar_type() == layout.dtype && value.sizes() == layout.sizes, name,
              " must have dtype ", layout.dtype, " and shape ", layout.sizes, ", but it has ",
              value.scalar_type(), " and ", value.sizes());
  layout.check_holds(value, name);
  TORCH_CHECK(!(options & kAnynpuUserManaged) || layout.suits(value), name,
              " is user-managed, so it must have strides ", layout.strides,
              ", and on a GPU start at a multiple of 16 bytes. It has strides ", value.strides(),
              " and the offset ", value.storage_offset(), ".");
}

void Constants::update(const NamedTensors& given, uint32_t options) {
  bool inactive = options & kAnynpuInactive;
  Tensors sources(constants_.size());
  for (const auto& [name, value] : given) {
    auto found = indices_.find(name);
    TORCH_CHECK(found != indices_.end(), "The package has no constant '", name, "'");
    check_value(constants_[found->second], value, options);
    sources[found->second] = value.variable_data();
  }

  // All that can fail comes before the first write.
  Buffer updated = buffer(inactive);
  for (size_t i = 0; i < sources.size(); ++i) {
    if (is_folded(constants_[i])) continue;
    const AnynpuConstant& constant = constants_[i];
    bool is_named = sources[i].defined();
    TORCH_CHECK(is_named || !constant.is_parameter || !(options & kAnynpuFullUpdate),
                "Cannot find constants: the update lacks '", constant.fqn, "'");
    // As in PyTorch, the inactive buffer inherits all that is not a parameter.
    if (!is_named && inactive && !constant.is_parameter) sources[i] = active_.values[i];
    if (!sources[i].defined()) continue;

    if (is_named && (options & kAnynpuUserManaged)) {
      updated.values[i] = std::exchange(sources[i], {});
      updated.is_users[i] = true;
    } else if (updated.is_users[i] || !updated.values[i].defined()) {
      updated.values[i] = layout_of(constant).allocate(device_of(constant));
      updated.is_users[i] = false;
    }
  }
  for (size_t i = 0; i < sources.size(); ++i) {
    c10::InferenceMode untracked;
    if (sources[i].defined()) layout_of(constants_[i]).copy(updated.values[i], sources[i]);
  }
  finish_writes(device_);
  updated.is_folded = false;
  buffer(inactive) = std::move(updated);
  if (!inactive) bind(active_);
}

void Constants::fold(bool inactive, AOTIProxyExecutorHandle proxy) {
  Buffer& target = buffer(inactive);
  const AnynpuConstant* missing = first_missing(target);
  TORCH_CHECK(!missing, "The package has no value for its constant '", missing->fqn,
              "'. Give it one with load_constants or update_constant_buffer.");
  if (!(model_.traits & kAnynpuFoldsConstants)) return;

  auto rebound = c10::make_scope_exit([this] { bind(active_); });
  bind(target);
  std::vector<AtenTensorHandle> handles(constants_.size());
  void* stream = engine().native_handle(current_stream(device_).engine_stream);
  check_model_call(model_.fold(container_.get(), handles.data(), stream, proxy),
                   "fold its constants");
  Tensors folded =
      torch::aot_inductor::alloc_tensors_by_stealing_from_handles(handles.data(), handles.size());
  for (size_t i = 0; i < folded.size(); ++i) {
    Tensor& value = target.values[i];
    if (!folded[i].defined()) continue;
    // A graph may hold the address, so it stays the same if the memory is this value's alone.
    c10::InferenceMode untracked;
    bool reusable =
        value.defined() && value.is_non_overlapping_and_dense() && value.storage().unique();
    value = reusable ? value.copy_(folded[i]) : folded[i];
  }
  finish_writes(device_);
  target.is_folded = true;
}

void Constants::swap() {
  const AnynpuConstant* missing = first_missing(inactive_);
  TORCH_CHECK(!missing, "The package cannot swap its constants: the inactive buffer lacks '",
              missing->fqn, "'");
  std::swap(active_, inactive_);
  bind(active_);
}

}  // namespace anynpu::packages
