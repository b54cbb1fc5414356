"""The operators of `torch.ops.npu`, one package or module for each family.

A public operator checks its arguments and calls aten operators or engine kernels of ours.
registry.py explains the two kinds.
"""

from anynpu.ops.attention.fusion import npu_fusion_attention
from anynpu.ops.registry import register

__all__ = ["npu_fusion_attention", "register"]
