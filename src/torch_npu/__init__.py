"""The names of Huawei's torch_npu, provided by anynpu."""

import torch

from anynpu import activation, npu

# torch_npu's versions follow PyTorch's.
__version__ = torch.__version__.partition("+")[0]

__all__ = ["npu"]

activation.alias_npu_module("torch_npu.npu")
