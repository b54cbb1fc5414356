"""How npu tensors are pickled for another process."""

from torch.multiprocessing.reductions import init_reductions

from anynpu.device.sharing import rebuild_npu_tensor, reduce_tensor

__all__ = ["init_reductions", "rebuild_npu_tensor", "reduce_tensor"]
