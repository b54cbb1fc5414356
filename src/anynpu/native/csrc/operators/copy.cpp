// copy_ is the one operator whose tensors may be on different devices.
#include <ATen/ops/copy_ops.h>

#include "device/task.h"
#include "library.h"
#include "operators/registration.h"

namespace anynpu {
namespace {

using at::Tensor;

// A plain CUDA tensor belongs to CUDA's current stream, which need not be the npu stream's.
Tensor& copy_through_host(Tensor& to, const Tensor& from) {
  return to.copy_(from.cpu());
}

bool is_foreign(const Tensor& tensor) {
  return !is_npu(tensor) && !tensor.is_cpu();
}

// One kernel serves the CPU and CUDA, and picks its way from the tensors.
void engine_copy(Tensor& to, const Tensor& from, bool non_blocking) {
  at::_ops::copy_::redispatch(c10::DispatchKeySet(c10::DispatchKey::CPU), to, from, non_blocking);
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (C10_UNLIKELY(is_foreign(to) || is_foreign(from))) return copy_through_host(to, from);

  Stream& stream = current_stream((is_npu(to) ? to : from).device().index());
  bool two_devices = is_npu(to) && is_npu(from) && to.device() != from.device();
  if (C10_LIKELY(!two_devices && !stream.defers())) {
    Crossing crossing;
    Tensor target = crossing.write(to), source = crossing.read(from);
    TaskScope scope(stream);
    engine_copy(target, source, non_blocking);
    return to;
  }

  Task task{stream.where.npu, {to, from}, /*writes=*/{0}};
  task.run = [non_blocking](Tensors both) {
    engine_copy(both[0], both[1], non_blocking);
    return Tensors();
  };
  // As on a card: pinned memory is touched when the stream gets there, a pageable source is staged,
  // and any other copy with the host waits for the stream.
  bool on_device = is_npu(to) && is_npu(from);
  task.shares_host_inputs = !on_device && non_blocking && (is_npu(to) ? from : to).is_pinned();
  if (on_device || task.shares_host_inputs || (non_blocking && is_npu(to))) {
    task.allocate_outputs = [&] {
      from.expand_as(to);  // a wrong shape is the caller's error, not a later one
      return Tensors();
    };
  }
  submit(std::move(task));
  return to;
}

}  // namespace

void register_copy_kernel() {
  aten_library(c10::DispatchKey::PrivateUse1).impl("copy_", TORCH_FN(copy));
}

}  // namespace anynpu
