"""Sorts the choices of n tokens by expert. The token t's choice c has the number `t * K + c`."""

from typing import Any

import torch
from torch import Tensor

from anynpu.ops.cache.scatter import write_rows
from anynpu.ops.registry import fused_kernel


def _empty_sorted(experts: Tensor, *_: Any) -> tuple[Tensor, ...]:
    dtypes = (experts.dtype, torch.int64, torch.int64, torch.int32)
    return tuple(experts.new_empty(experts.numel(), dtype=each) for each in dtypes)


@fused_kernel(meta=_empty_sorted)
def sort_choices(
    experts: Tensor, low: int | None, high: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's expert, choice and token, and each choice's row.

    Given a range, an expert outside it becomes `high`, and its choice has the row -1.
    """
    ids = experts.flatten()
    if low is not None and high is not None:
        ids = ids.clamp(max=high).masked_fill_(ids < low, high)
    ids, order = ids.sort(stable=True)
    rows = torch.arange(ids.size(0), dtype=torch.int32, device=ids.device)
    if high is not None:
        rows.masked_fill_(ids == high, -1)
    return ids, order, order // experts.size(1), torch.empty_like(rows).scatter_(0, order, rows)


def _empty_named(experts: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    return tuple(experts.new_empty(experts.numel(), dtype=torch.int32) for _ in range(3))


@fused_kernel(meta=_empty_named, cuda="experts")
def sort_named_choices(experts: Tensor, names: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's expert and token, and each name's row or -1. The name r is the token r % n's."""
    ids, order = experts.flatten().sort(stable=True)
    names = names.flatten().gather(0, order)
    rows = torch.arange(ids.size(0), dtype=torch.int32, device=ids.device)
    places = torch.full_like(rows, -1)
    write_rows("npu_moe_init_routing", places, names.unsqueeze(1), rows)
    return ids.int(), (names % experts.size(0)).int(), places


@fused_kernel(meta=lambda ids, first, end, dtype: ids.new_empty(end - first, dtype=dtype))
def count_up_to(ids: Tensor, first: int, end: int, dtype: torch.dtype) -> Tensor:
    """For each expert in `range(first, end)`, how many of the sorted ids are at most that."""
    experts = torch.arange(first, end, dtype=ids.dtype, device=ids.device)
    return torch.searchsorted(ids.contiguous(), experts, right=True, out_int32=dtype == torch.int32)
