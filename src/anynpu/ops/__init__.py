"""The operators of `torch.ops.npu`, one package or module for each family.

A public operator checks its arguments and calls aten operators or engine kernels of ours.
registry.py explains the kinds.
"""

from anynpu.ops.attention.fusion import npu_fusion_attention
from anynpu.ops.inspection import print_npugraph_tensor, save_npugraph_tensor
from anynpu.ops.registry import register

__all__ = ["npu_fusion_attention", "print_npugraph_tensor", "register", "save_npugraph_tensor"]
