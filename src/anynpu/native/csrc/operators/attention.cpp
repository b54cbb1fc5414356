// scaled_dot_product_attention asks a stub which kernel to use, and without one does plain maths.
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_ops.h>

#include "library.h"
#include "operators/forwarder.h"
#include "operators/registration.h"

namespace anynpu {
namespace {

using at::Tensor;

int64_t engine_choice(const Tensor& query, const Tensor& key, const Tensor& value,
                      const std::optional<Tensor>& mask, double dropout, bool causal,
                      std::optional<double> scale, bool grouped) {
  std::optional<Tensor> engine_mask;
  if (mask) engine_mask = stand_in(*mask);
  return at::_ops::_fused_sdp_choice::redispatch(c10::DispatchKeySet(engine_key()), stand_in(query),
                                                 stand_in(key), stand_in(value), engine_mask,
                                                 dropout, causal, scale, grouped);
}

}  // namespace

void register_attention_choice() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&engine_choice);
  aten_library(c10::DispatchKey::PrivateUse1).impl("_fused_sdp_choice", TORCH_FN(engine_choice));
}

}  // namespace anynpu
