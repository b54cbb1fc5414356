#include <anynpu/launch.h>

#include "device/task.h"

namespace anynpu {
namespace {

EngineStream under(const Stream& stream) {
  return {stream.where.device, engine().native_handle(stream.engine_stream)};
}

c10::DeviceIndex common_device(const std::string& name, const Tensors& tensors) {
  std::optional<c10::Device> device;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined()) continue;
    TORCH_CHECK(is_npu(tensor), name, ": Expected npu tensors, but got one on ", tensor.device());
    TORCH_CHECK(!device || device == tensor.device(), name,
                ": Expected all tensors to be on the same device, but found at least two devices, ",
                *device, " and ", tensor.device());
    device = tensor.device();
  }
  return device ? device->index() : current_device();
}

}  // namespace

void launch(std::string name, Tensors reads, Tensors writes, Kernel kernel) {
  size_t read_count = reads.size();
  Task task{.inputs = std::move(reads), .name = std::move(name), .never_waits = true};
  for (at::Tensor& written : writes) {
    if (written.defined()) task.writes.push_back(task.inputs.size());
    task.inputs.push_back(std::move(written));
  }
  task.device = common_device(task.name, task.inputs);
  task.writes_only = true;
  task.allocate_outputs = [] { return Tensors(); };
  // A replay may run it on another stream than the one that captured it.
  task.run = [kernel = std::move(kernel), read_count, device = task.device](Tensors tensors) {
    at::TensorList all(tensors);
    kernel(under(current_stream(device)), all.slice(0, read_count), all.slice(read_count));
    return Tensors();
  };
  submit(std::move(task));
}

EngineStream engine_stream(aclrtStream handle) {
  Stream& stream = stream_with_handle(-1, handle);
  TORCH_CHECK(!stream.recorder(),
              "anynpu::engine_stream: this npu stream is capturing or updating an NPU graph, which "
              "would miss work that goes straight to the engine. Use anynpu::launch.");
  stream.flush();
  return under(stream);
}

}  // namespace anynpu
