// The two buffers of a model's constants. PyTorch's container has such a pair, but it copies whole
// storages unchecked, runs with constants that it has never had, and in some releases cannot update
// a constant of the host. So the core keeps them, as ordinary tensors, and lends them to the model.
#pragma once

#include "packages/layouts.h"

namespace anynpu::packages {

using NamedTensors = std::vector<std::pair<const char*, at::Tensor>>;

// The caller is in a task of the current stream, and keeps runs out of what it changes.
class Constants {
 public:
  Constants(const AnynpuModel& model, std::shared_ptr<void> container, c10::DeviceIndex device);

  bool can_run() const { return can_run_; }
  // What a run that starts now reads.
  const Tensors& bound() const { return bound_; }
  // Throws if a constant has no value.
  void fold(bool inactive, AOTIProxyExecutorHandle proxy);
  void update(const NamedTensors& values, uint32_t options);
  // A null blob stands for the weights in the library.
  void load(const uint8_t* blob);
  void swap();
  void free_inactive() { inactive_ = Buffer(constants_.size()); }
  // By their original names, until the next call of any method.
  c10::ArrayRef<AOTInductorConstantMapEntry> lend(bool inactive);

 private:
  struct Buffer {
    explicit Buffer(size_t count) : values(count), is_users(count) {}

    Tensors values;
    std::vector<bool> is_users;
    bool is_folded = false;
    std::vector<AOTInductorConstantMapEntry> lent;
  };

  Buffer& buffer(bool inactive) { return inactive ? inactive_ : active_; }
  c10::Device device_of(const AnynpuConstant& constant) const;
  const AnynpuConstant* first_missing(const Buffer& buffer) const;
  void check_value(const AnynpuConstant& constant, const at::Tensor& value, uint32_t options) const;
  void bind(const Buffer& buffer);

  const AnynpuModel& model_;
  const std::shared_ptr<void> container_;
  const c10::DeviceIndex device_;
  std::vector<AnynpuConstant> constants_;
  // From a constant's name, or else its original one, which may not be unique.
  std::unordered_map<std::string_view, size_t> indices_;
  Buffer active_, inactive_;
  // What the model's handles point to.
  Tensors bound_;
  std::atomic<bool> can_run_ = false;
};

// Throws the message that one of the model's functions returned, if any.
void check_model_call(const char* message, const char* what);

}  // namespace anynpu::packages
