"""Sharing npu tensors between processes. `torch.multiprocessing` does so by itself."""

from torch_npu.multiprocessing import reductions

__all__ = ["reductions"]
