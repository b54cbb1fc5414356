"""Errors that only a kernel can see, such as a bad index. See Note [Deferred failures] in the core.

A message is constant text, in which `{value}` and `{limit}` stand for those of the fault. It
becomes a RuntimeError, at once on `cpu` and at the next wait on `cuda`. Nothing stops the kernel,
so it must still keep its own accesses in bounds.
"""

import torch
from torch import Tensor

from anynpu.native import core


def register() -> None:
    torch.fx.node.has_side_effect(torch.ops.anynpu.report_fault.default)


def slot(message: str) -> Tensor:
    """What `engines.cuda.faults.report` writes to. It is the caller's, so ask at every launch."""
    return core.fault_slot(message)


def address(message: str) -> int:
    """Of that slot, for a kernel in CUDA C++."""
    return core.fault_address(message)


def check(bad: Tensor, values: Tensor, limit: int | Tensor, message: str) -> None:
    """Reports one of the integers `values` at which `bad` holds. `limit` is not negative."""
    if not bad.numel():
        return
    value = torch.where(bad, values.long(), torch.iinfo(torch.int64).min).amax()
    finding = torch.stack([bad.any().long(), value, torch.zeros_like(value) + limit])
    torch.ops.anynpu.report_fault.default(finding, message)
