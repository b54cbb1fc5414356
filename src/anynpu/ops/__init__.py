"""The operators of `torch.ops.npu`, one package or module for each family.

A public operator checks its arguments and calls aten operators or engine kernels of ours.
registry.py explains the kinds.
"""

from anynpu.ops.attention import merge  # noqa: F401
from anynpu.ops.attention.inference import handlers, operators, paged  # noqa: F401
from anynpu.ops.attention.training.fusion import npu_fusion_attention
from anynpu.ops.cache import operators as _cache_operators  # noqa: F401
from anynpu.ops.inspection import print_npugraph_tensor, save_npugraph_tensor
from anynpu.ops.registry import packet, register

__all__ = [
    "npu_fusion_attention",
    "packet",
    "print_npugraph_tensor",
    "register",
    "save_npugraph_tensor",
]
