"""`torch_npu._C._distributed_c10d`."""

from anynpu.distributed.backend import ProcessGroupHCCL

__all__ = ["ProcessGroupHCCL"]
