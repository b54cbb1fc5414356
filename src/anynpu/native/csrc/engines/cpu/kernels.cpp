// PyTorch's composite operators treat npu as a GPU and ask for kernels that the CPU lacks.
#include "engines/cpu/kernels.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/histc.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/zeros_like.h>

#include "library.h"

namespace anynpu::cpu {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

bool given(const OptionalTensor& tensor) {
  return tensor && tensor->defined();
}

// The workspaces have CUDA's shapes, which the meta kernels and derivative formulas expect.
// LSTM keeps the four activated gates.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                             const Tensor& cell, const OptionalTensor& input_bias,
                                             const OptionalTensor& hidden_bias) {
  Tensor gates = input_gates.add(hidden_gates);
  if (given(input_bias)) gates.add_(*input_bias).add_(*hidden_bias);
  auto gate = gates.unsafe_chunk(4, 1);
  Tensor written = gate[0].sigmoid_().mul(gate[2].tanh_());
  Tensor new_cell = written.addcmul_(gate[1].sigmoid_(), cell);
  return {new_cell.tanh().mul_(gate[3].sigmoid_()), new_cell, gates};
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell_backward(const OptionalTensor& grad_hidden,
                                                      const OptionalTensor& grad_new_cell,
                                                      const Tensor& cell, const Tensor& new_cell,
                                                      const Tensor& workspace, bool has_bias) {
  if (!given(grad_hidden) && !given(grad_new_cell)) return {};
  auto gate = workspace.unsafe_chunk(4, 1);
  Tensor hidden = given(grad_hidden) ? *grad_hidden : at::zeros_like(cell);
  Tensor squashed = new_cell.tanh();
  Tensor grad = at::tanh_backward(hidden.mul(gate[3]), squashed);
  if (given(grad_new_cell)) grad.add_(*grad_new_cell);
  Tensor gates = at::cat(
      {at::sigmoid_backward(grad.mul(gate[2]), gate[0]),
       at::sigmoid_backward(grad.mul(cell), gate[1]), at::tanh_backward(grad.mul(gate[0]), gate[2]),
       at::sigmoid_backward(hidden.mul(squashed), gate[3])},
      1);
  return {gates, grad.mul_(gate[1]), has_bias ? gates.sum(0) : Tensor()};
}

// GRU keeps the reset, update and new gates, the old state, and the state's share of the new gate.
std::tuple<Tensor, Tensor> gru_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                    const Tensor& state, const OptionalTensor& input_bias,
                                    const OptionalTensor& hidden_bias) {
  bool biased = given(input_bias);
  auto input = (biased ? input_gates.add(*input_bias) : input_gates).unsafe_chunk(3, 1);
  auto hidden = (biased ? hidden_gates.add(*hidden_bias) : hidden_gates).unsafe_chunk(3, 1);
  Tensor reset = input[0].add(hidden[0]).sigmoid_();
  Tensor update = input[1].add(hidden[1]).sigmoid_();
  Tensor fresh = input[2].addcmul(reset, hidden[2]).tanh_();
  return {state.sub(fresh).mul_(update).add_(fresh),
          at::cat({reset, update, fresh, state, hidden[2]}, 1)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_cell_backward(const Tensor& grad,
                                                                     const Tensor& workspace,
                                                                     bool has_bias) {
  auto kept = workspace.unsafe_chunk(5, 1);
  const Tensor &reset = kept[0], &update = kept[1], &fresh = kept[2], &state = kept[3];
  Tensor grad_state = grad.mul(update);
  Tensor grad_fresh = at::tanh_backward(grad.sub(grad_state), fresh);
  Tensor grad_reset = at::sigmoid_backward(grad_fresh.mul(kept[4]), reset);
  Tensor grad_update = at::sigmoid_backward(state.sub(fresh).mul_(grad), update);
  Tensor input = at::cat({grad_reset, grad_update, grad_fresh}, 1);
  Tensor hidden = at::cat({grad_reset, grad_update, grad_fresh.mul(reset)}, 1);
  return {input, hidden, grad_state, has_bias ? input.sum(0) : Tensor(),
          has_bias ? hidden.sum(0) : Tensor()};
}

// The CPU's own kernel takes no generator, and the default one belongs to the host program.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, std::optional<bool> train) {
  Tensor mask = at::empty_like(input, input.options().dtype(at::kBool));
  if (!train.value_or(true)) return {input.clone(), mask.fill_(true)};
  mask.bernoulli_(1 - p);
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

// A GPU counts integers too, and mixture-of-experts models rely on that off the CPU.
Tensor histogram(const Tensor& input, int64_t bins, const at::Scalar& min, const at::Scalar& max) {
  bool integral = at::isIntegralType(input.scalar_type(), /*includeBool=*/false);
  // Strict mode would take float64 for the caller's, so it is used only where float32 is inexact.
  double low = min.toDouble(), high = max.toDouble();
  bool small =
      low < high && std::max({double(input.numel()), -low, high, (high - low) * bins}) < 0x1p24;
  Tensor values = integral ? input.to(small ? at::kFloat : at::kDouble) : input;
  Tensor counts = values.new_empty({std::max<int64_t>(bins, 0)});
  return at::histc_out(counts, values, bins, min, max).to(input.scalar_type());
}

}  // namespace

void register_kernels() {
  auto& host = aten_library(c10::DispatchKey::CPU);
  host.impl("_thnn_fused_lstm_cell", &lstm_cell);
  host.impl("_thnn_fused_lstm_cell_backward_impl", &lstm_cell_backward);
  host.impl("_thnn_fused_gru_cell", &gru_cell);
  host.impl("_thnn_fused_gru_cell_backward", &gru_cell_backward);

  auto& npu = aten_library(c10::DispatchKey::PrivateUse1);
  npu.impl("native_dropout", &dropout);
  npu.impl("histc", &histogram);
}

}  // namespace anynpu::cpu
