// PyTorch's composite operators reach these CUDA kernels only after asking `is_cuda()`.
#include "engines/cuda/kernels.h"

#include <ATen/core/Tensor.h>
#include <ATen/native/Normalization.h>
#include <ATen/ops/_batch_norm_impl_index_native.h>
#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_softmax.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/cudnn_batch_norm.h>
#include <ATen/ops/group_norm_native.h>
#include <ATen/ops/log_softmax_native.h>
#include <ATen/ops/softmax_native.h>

#include "device/retag.h"
#include "library.h"

namespace anynpu::cuda {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// scaled_dot_product_attention takes this route when it chooses flash attention off CUDA.
std::tuple<Tensor, Tensor> flash_attention(const Tensor& query, const Tensor& key,
                                           const Tensor& value, double dropout, bool causal,
                                           const OptionalTensor& mask,
                                           std::optional<double> scale) {
  TORCH_CHECK(!mask || !mask->defined(), "flash attention on the cuda engine takes no mask");
  int64_t head_size =
      query.is_nested() ? query.size(-1) : query.sym_size(-1).guard_int(__FILE__, __LINE__);
  int64_t padding = -head_size & 7;
  auto pad = [&](const Tensor& t) { return padding ? at::constant_pad_nd(t, {0, padding}) : t; };
  auto results = at::_scaled_dot_product_flash_attention(
      pad(query), pad(key), pad(value), dropout, causal, /*return_debug_mask=*/false,
      scale.value_or(1 / std::sqrt(double(head_size))));
  Tensor& output = std::get<0>(results);
  return {padding ? output.slice(-1, 0, head_size) : output, std::get<1>(results)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, int64_t> batch_norm(
    const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
    const OptionalTensor& mean, const OptionalTensor& variance, bool training, double momentum,
    double eps, bool cudnn_enabled) {
  auto probe = [](const OptionalTensor& t) { return stand_in(t.value_or(Tensor())); };
  bool use_cudnn = input.sym_numel() != 0 &&
                   at::native::_select_batch_norm_backend(
                       stand_in(input), probe(weight), probe(bias), probe(mean), probe(variance),
                       training, eps) == at::native::BatchNormBackend::Cudnn;
  if (!use_cudnn) {
    return at::native::_batch_norm_impl_index(input, weight, bias, mean, variance, training,
                                              momentum, eps, cudnn_enabled);
  }
  auto dense = [](const OptionalTensor& t) { return t && t->defined() ? t->contiguous() : t; };
  auto results =
      at::cudnn_batch_norm(input.contiguous(input.suggest_memory_format()), weight->contiguous(),
                           dense(bias), dense(mean), dense(variance), training, momentum, eps);
  constexpr int64_t kCudnnImplementation = 1;
  return std::tuple_cat(std::move(results), std::make_tuple(kCudnnImplementation));
}

// The composite leaves an npu input channels-last, which CUDA's kernel refuses.
Tensor group_norm(const Tensor& input, int64_t groups, const OptionalTensor& weight,
                  const OptionalTensor& bias, double eps, bool cudnn_enabled) {
  return at::native::group_norm(input.contiguous(), groups, weight, bias, eps, cudnn_enabled);
}

// Autocast asks for float32 results, and these kernels can widen float16 as they read it.
bool widens_half(const Tensor& input, std::optional<c10::ScalarType> dtype) {
  return input.scalar_type() == at::kHalf && dtype == at::kFloat;
}

Tensor softmax(const Tensor& input, int64_t dim, std::optional<c10::ScalarType> dtype) {
  return widens_half(input, dtype) ? at::_softmax(input, dim, /*half_to_float=*/true)
                                   : at::native::softmax(input, dim, dtype);
}

Tensor log_softmax(const Tensor& input, int64_t dim, std::optional<c10::ScalarType> dtype) {
  return widens_half(input, dtype) ? at::_log_softmax(input, dim, /*half_to_float=*/true)
                                   : at::native::log_softmax(input, dim, dtype);
}

}  // namespace

void register_kernels() {
  // Under both keys, so that autograd and tracing see the calls inside.
  for (auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1}) {
    auto& library = aten_library(key);
    library.impl("_scaled_dot_product_flash_attention_for_cpu", &flash_attention);
    library.impl("_batch_norm_impl_index", &batch_norm);
    library.impl("group_norm", &group_norm);
    library.impl("softmax.int", &softmax);
    library.impl("log_softmax.int", &log_softmax);
  }
}

}  // namespace anynpu::cuda
