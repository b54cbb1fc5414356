// Runs a model that AOTInductor compiled for npu. PyTorch's AOTIModelPackageLoader makes one
// itself.
#pragma once

#include <torch/csrc/inductor/aoti_runner/model_container_runner.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>

namespace torch::inductor {

class TORCH_NPU_API AOTIModelContainerRunnerNpu : public AOTIModelContainerRunner {
 public:
  // Makes the device current. A bare "npu" is npu:0.
  AOTIModelContainerRunnerNpu(const std::string& model_so_path, size_t num_models = 1,
                              const std::string& device_str = "npu",
                              const std::string& cubin_dir = "",
                              const bool run_single_threaded = false);
  ~AOTIModelContainerRunnerNpu() override;

  std::vector<at::Tensor> run_with_npu_stream(const std::vector<at::Tensor>& inputs,
                                              const c10_npu::NPUStream& stream);
  // Also refuses a file that is too short, which the base would read past.
  void update_constant_buffer_from_blob(const std::string& weights_path);

 protected:
  // A null handle is the current stream of the current device.
  std::vector<at::Tensor> run_impl(std::vector<AtenTensorHandle>& input_handles,
                                   void* stream_handle) override;

 private:
  class Loading;
  AOTIModelContainerRunnerNpu(const Loading& loading, size_t num_models,
                              const std::string& cubin_dir, bool run_single_threaded);

  c10::DeviceIndex npu_index_;  // -1 for a plain CPU model
};

}  // namespace torch::inductor
