// The two buffers of a model's constants. PyTorch's container copies whatever it is given, and runs
// with constants that it has never had, so this keeps account and checks.
#pragma once

#include "packages/layouts.h"

namespace anynpu::packages {

using NamedTensors = std::vector<std::pair<const char*, at::Tensor>>;

// The caller has entered the stream that it passes, and keeps runs out of what it changes.
class Constants {
 public:
  Constants(const AnynpuModel& model, void* container, Placement where);

  bool can_run() const { return can_run_; }
  // Throws if a constant has no value.
  void fold(bool inactive, const Stream& stream, AOTIProxyExecutorHandle proxy);
  void update(const NamedTensors& values, uint32_t options, const Stream& stream);
  void load_blob(const uint8_t* blob);
  void swap();
  void free_inactive();
  // By their original names. Those on npu keep `owner` alive.
  NamedTensors extract(bool inactive, std::shared_ptr<void> owner) const;

 private:
  struct Buffer {
    std::vector<bool> has_value;
    bool is_folded = false;
  };

  Buffer& buffer(bool inactive) { return inactive ? inactive_ : active_; }
  Tensors engine_values(bool inactive) const;
  size_t index_of(std::string_view name) const;
  const AnynpuConstant* first_missing(const Buffer& buffer) const;
  void check_value(const AnynpuConstant& constant, const at::Tensor& value, uint32_t options) const;
  void note_loaded();
  void note_change();

  const AnynpuModel& model_;
  void* const container_;
  const Placement where_;
  std::vector<AnynpuConstant> constants_;
  std::unordered_map<std::string_view, size_t> indices_;
  Buffer active_, inactive_;
  std::atomic<bool> can_run_ = false;
};

// Throws the message that one of the model's functions returned, if any.
void check_model_call(const char* message, const char* what);

}  // namespace anynpu::packages
