"""Device times for npu in PyTorch's profiler, and the interface of `torch_npu.profiler`."""

from anynpu.profiler.patches import apply as register

__all__ = ["register"]
