// PyTorch's header of the same name, with the npu part of the C interface.
#pragma once

#include <torch/csrc/inductor/aoti_torch/utils.h>
#include <torch_npu/csrc/inductor/aoti_torch/c/shim.h>
