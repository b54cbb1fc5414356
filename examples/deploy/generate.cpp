// Continues a prompt with the language model that export.py packaged. No Python is involved.
//   generate PACKAGE COUNT TOKEN...
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch_npu/csrc/inductor/aoti_runner/model_container_runner_npu.h>
#include <torch_npu/torch_npu.h>

#include <iostream>

void generate(const std::string& package, int count, const std::vector<int64_t>& prompt) {
  torch::inductor::AOTIModelPackageLoader loader(package);
  auto* runner = dynamic_cast<torch::inductor::AOTIModelContainerRunnerNpu*>(loader.get_runner());
  TORCH_CHECK(runner, package, " was not compiled for npu");

  // The guard puts our own operators on the stream that the model is given.
  c10_npu::NPUStream stream = c10_npu::getNPUStreamFromPool();
  c10_npu::NPUStreamGuard guard(stream);
  at::Tensor tokens = at::tensor(prompt).unsqueeze(0).to(stream.device());
  for (int step = 0; step < count; ++step) {
    at::Tensor logits = runner->run_with_npu_stream({tokens}, stream)[0];
    tokens = at::cat({tokens, logits.argmax(-1, /*keepdim=*/true)}, 1);
  }

  tokens = tokens.cpu();  // the first wait for the device
  for (int64_t token : c10::ArrayRef(tokens.const_data_ptr<int64_t>(), tokens.numel())) {
    std::cout << token << '\n';
  }
}

int main(int argc, char** argv) try {
  TORCH_CHECK(argc > 3, "usage: generate PACKAGE COUNT TOKEN...");
  std::vector<int64_t> prompt;
  for (int i = 3; i < argc; ++i) prompt.push_back(std::stoll(argv[i]));
  generate(argv[1], std::stoi(argv[2]), prompt);
  torch_npu::finalize_npu();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
