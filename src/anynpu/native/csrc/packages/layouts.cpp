#include "packages/layouts.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include <map>

namespace anynpu::packages {
namespace {

Layout take_layout(const AnynpuArgument& argument, const int64_t*& numbers) {
  size_t dims = argument.dims;
  const int64_t* sizes = std::exchange(numbers, numbers + 2 * dims);
  return {c10::ScalarType(argument.dtype), {sizes, dims}, {sizes + dims, dims}};
}

bool has_strides(const at::Tensor& tensor, const Layout& layout) {
  if (tensor.numel() == 0) return true;
  for (size_t dim = 0; dim < layout.sizes.size(); ++dim) {
    if (layout.sizes[dim] > 1 && tensor.stride(dim) != layout.strides[dim]) return false;
  }
  return true;
}

// Whether elements may share memory, as those of an expanded tensor do.
bool overlaps(const Layout& layout) {
  std::multimap<int64_t, int64_t> sizes_by_stride;
  for (size_t dim = 0; dim < layout.sizes.size(); ++dim) {
    if (layout.sizes[dim] > 1) sizes_by_stride.emplace(layout.strides[dim], layout.sizes[dim]);
  }
  int64_t span = 1;
  for (auto [stride, size] : sizes_by_stride) {
    if (stride < span) return true;
    span += stride * (size - 1);
  }
  return false;
}

// Inductor's Triton kernels assume this of their pointers. Its C++ kernels do not.
bool is_aligned(const at::Tensor& tensor) {
  return uintptr_t(tensor.const_data_ptr()) % 16 == 0 || tensor.is_cpu() ||
         engine().type == c10::kCPU;
}

}  // namespace

bool Layout::suits(const at::Tensor& tensor) const {
  return has_strides(tensor, *this) && !tensor.is_conj() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && is_aligned(tensor);
}

void Layout::check_holds(const at::Tensor& tensor, const std::string& name) const {
  TORCH_CHECK(has_strides(tensor, *this) || !overlaps(*this), name, " must have strides ", strides,
              ", but it has ", tensor.strides(), ". Its elements shared memory at export, so the ",
              "model does not read them all. Export it with a contiguous tensor.");
}

at::Tensor Layout::allocate(c10::Device device) const {
  return at::empty_strided(sizes, strides, c10::TensorOptions(device).dtype(dtype));
}

at::Tensor Layout::copy(const at::Tensor& to, const at::Tensor& from) const {
  c10::AutoGradMode no_grad(false);
  if (!overlaps(*this)) return to.copy_(from);
  int64_t span = at::detail::computeStorageNbytes(sizes, strides, /*itemsize=*/1);
  to.as_strided({span}, {1}).copy_(from.as_strided({span}, {1}));
  return to;
}

RunLayouts::RunLayouts(const AnynpuModel& model, c10::DeviceIndex device, const Tensors& inputs)
    : model_(model), device_(kNpu, device) {
  TORCH_CHECK(inputs.size() == model.input_count, "The package takes ", model.input_count,
              " input tensors, but got ", inputs.size());
  c10::SmallVector<int64_t, 32> given;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor& input = inputs[i];
    const AnynpuArgument& wanted = model.inputs[i];
    TORCH_CHECK(input.defined() && input.layout() == c10::kStrided && !input.is_nested(), "Input ",
                i, " of the package must be a dense tensor");
    c10::Device place = wanted.place == kAnynpuOnNpu ? device_ : c10::Device(c10::kCPU);
    TORCH_CHECK(wanted.place == kAnynpuOnNpu ? input.device() == place : input.is_cpu(), "Input ",
                i, " of the package must be on ", place, ", but it is on ", input.device());
    TORCH_CHECK(input.scalar_type() == c10::ScalarType(wanted.dtype), "Input ", i,
                " of the package must have dtype ", c10::ScalarType(wanted.dtype), ", but it has ",
                input.scalar_type());
    TORCH_CHECK(input.dim() == wanted.dims, "Input ", i, " of the package must have ", wanted.dims,
                " dimensions, but its shape is ", input.sizes());
    given.append(input.sizes().begin(), input.sizes().end());
    given.append(input.strides().begin(), input.strides().end());
  }

  size_t count = outputs_start_ = given.size();
  for (size_t i = 0; i < model.output_count; ++i) count += 2 * model.outputs[i].dims;
  expected_.resize(count);
  const char* broken_rule = model.layouts(given.data(), expected_.data());
  TORCH_CHECK(!broken_rule, broken_rule);

  const int64_t* numbers = expected_.data();
  for (size_t i = 0; i < inputs.size(); ++i) {
    c10::IntArrayRef sizes = take_layout(model.inputs[i], numbers).sizes;
    TORCH_CHECK(inputs[i].sizes() == sizes, "Input ", i, " of the package must have shape ", sizes,
                ", but it has ", inputs[i].sizes());
  }
}

std::vector<std::pair<at::Tensor, at::Tensor>> RunLayouts::conform(Tensors& inputs) const {
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  const int64_t* numbers = expected_.data();
  for (size_t i = 0; i < inputs.size(); ++i) {
    Layout layout = take_layout(model_.inputs[i], numbers);
    if (layout.suits(inputs[i])) continue;
    layout.check_holds(inputs[i], c10::str("Input ", i, " of the package"));
    at::Tensor copy = layout.copy(layout.allocate(inputs[i].device()), inputs[i]);
    if (model_.inputs[i].is_written) written.emplace_back(inputs[i], copy);
    inputs[i] = std::move(copy);
  }
  return written;
}

std::optional<Tensors> RunLayouts::allocate_outputs() const {
  if (!(model_.traits & kAnynpuPredictsOutputs)) return std::nullopt;
  // A queued run would write to a copy of it.
  for (const AnynpuArgument& input : c10::ArrayRef(model_.inputs, model_.input_count)) {
    if (input.is_written && input.place == kAnynpuOnHost) return std::nullopt;
  }
  Tensors outputs;
  const int64_t* numbers = expected_.data() + outputs_start_;
  for (const AnynpuArgument& output : c10::ArrayRef(model_.outputs, model_.output_count)) {
    Layout layout = take_layout(output, numbers);
    outputs.push_back(output.place == kAnynpuNone ? at::Tensor() : layout.allocate(device_));
  }
  return outputs;
}

}  // namespace anynpu::packages
