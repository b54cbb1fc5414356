"""The names of Huawei's torch_npu, provided by anynpu."""

import torch

from anynpu import activation, npu
from anynpu.ops import npu_fusion_attention, print_npugraph_tensor, save_npugraph_tensor
from torch_npu import _C, utils

# torch_npu's versions follow PyTorch's.
__version__ = torch.__version__.partition("+")[0]

__all__ = [
    "_C",
    "npu",
    "npu_fusion_attention",
    "print_npugraph_tensor",
    "save_npugraph_tensor",
    "utils",
]

activation.alias_npu_module("torch_npu.npu")
