"""Fused optimisers."""

from anynpu.optim import NpuFusedAdam, NpuFusedAdamW, NpuFusedSGD

__all__ = ["NpuFusedAdam", "NpuFusedAdamW", "NpuFusedSGD"]
