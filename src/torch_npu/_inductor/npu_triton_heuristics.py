"""The names by which generated code defines a user's Triton kernel."""

from anynpu.compiler.user_kernels.heuristics import PrecomputedGridNpu, user_autotune_npu

__all__ = ["PrecomputedGridNpu", "user_autotune_npu"]
