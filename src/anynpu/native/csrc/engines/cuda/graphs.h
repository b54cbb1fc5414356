#pragma once

#include "engines/graphs.h"

namespace anynpu::cuda {

// PyTorch's CUDA graphs and private pools cannot be compiled against without a toolkit, so Python
// supplies them: see engines/cuda/graphs.py.
class TorchGraph {
 public:
  virtual ~TorchGraph() = default;
  // Ends the capture and returns the cudaGraph_t, which this object owns.
  virtual void* end() = 0;
  virtual void replay() = 0;
};

class TorchPool {
 public:
  virtual ~TorchPool() = default;
  // Starts capturing the current CUDA stream.
  virtual std::unique_ptr<TorchGraph> begin() = 0;
  // Sends the calling thread's allocations to the pool, or stops that.
  virtual void divert(bool on) = 0;
};

extern ANYNPU_API std::unique_ptr<TorchPool> (*new_torch_pool)(c10::DeviceIndex gpu);

std::shared_ptr<EnginePool> new_graph_pool(c10::Device gpu);

}  // namespace anynpu::cuda
