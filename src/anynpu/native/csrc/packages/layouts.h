// Generated code trusts what it is given, and would read out of bounds. These checks come first.
#pragma once

#include <anynpu/package/abi.h>

#include "device/task.h"

namespace anynpu::packages {

struct Layout {
  c10::ScalarType dtype;
  c10::IntArrayRef sizes;
  c10::IntArrayRef strides;

  // Whether code that assumes this layout reads the right values from a tensor of these sizes.
  bool suits(const at::Tensor& tensor) const;
  // Throws unless a tensor of these sizes can be copied into this layout.
  void check_holds(const at::Tensor& tensor, const std::string& name) const;
  at::Tensor allocate(c10::Device device) const;
  // Returns `to`, which has this layout.
  at::Tensor copy(const at::Tensor& to, const at::Tensor& from) const;
};

// The layouts of the inputs and outputs of one run.
class RunLayouts {
 public:
  // Throws unless the inputs have the model's devices, dtypes and sizes.
  RunLayouts(const AnynpuModel& model, c10::DeviceIndex device, const Tensors& inputs);

  // Replaces each input that does not suit the model by a copy. Returns those that the model
  // writes, as pairs of the original and its copy.
  std::vector<std::pair<at::Tensor, at::Tensor>> conform(Tensors& inputs) const;
  std::optional<Tensors> allocate_outputs() const;

 private:
  const AnynpuModel& model_;
  const c10::Device device_;
  c10::SmallVector<int64_t, 32> expected_;
  size_t outputs_start_ = 0;
};

}  // namespace anynpu::packages
