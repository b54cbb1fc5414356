// How an extension runs kernels of its own on npu memory, which is CPU or CUDA memory.
//
// An npu stream may be holding earlier work back behind a graph's gate, or be capturing. A kernel
// that went straight to the hardware would overtake that work, or be missing from the graph.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>

#include <functional>
#include <string>
#include <vector>

namespace anynpu {

// What is under an npu stream.
struct EngineStream {
  c10::Device device;  // cpu, or a cuda device
  void* handle;        // a cudaStream_t, or null on cpu
};

// Gets the tensors as tensors of `stream.device` over the same memory. That device and that stream
// are current. It must not resize the tensors, nor use npu tensors.
using Kernel =
    std::function<void(EngineStream stream, at::TensorList reads, at::TensorList writes)>;

// Gives `kernel` its turn on the current stream of the tensors' device, like an operator. It may be
// called later, on another thread, and at each replay of a graph: let it capture by value.
C10_NPU_API void launch(std::string name, std::vector<at::Tensor> reads,
                        std::vector<at::Tensor> writes, Kernel kernel);

// For work that cannot be put in a function. Blocks until the engine has all that the stream was
// given, so the answer is good for work that is issued at once. Throws during a capture.
C10_NPU_API EngineStream engine_stream(aclrtStream stream);

}  // namespace anynpu
