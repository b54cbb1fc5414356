"""Moves the values that describe a graph between npu and the engine."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from anynpu import engines
from anynpu.native import core


def npu_index(value: object) -> int | None:
    """The index of an npu device or tensor, and None for anything else."""
    device = value.device if isinstance(value, torch.Tensor) else value
    if not isinstance(device, torch.device) or device.type != "npu":
        return None
    return core.current_device() if device.index is None else device.index


def npu_indices(values: Any) -> list[int]:
    return [index for index in map(npu_index, tree_leaves(values)) if index is not None]


def moved(fake: FakeTensor, device: torch.device) -> FakeTensor:
    """The same storage, sizes and symbols on another device."""
    with _disable_current_modes(), in_kernel_invocation_manager(fake.fake_mode):
        meta = torch.empty(0, dtype=fake.dtype, device="meta")
        meta.set_(fake.untyped_storage(), fake.storage_offset(), fake.shape, fake.stride())
        torch._C._set_conj(meta, fake.is_conj())
        torch._C._set_neg(meta, fake.is_neg())
        return FakeTensor(fake.fake_mode, meta.requires_grad_(fake.requires_grad), device)


def to_engine(values: Any) -> Any:
    """Replaces the npu devices and tensors, real or fake, at any depth."""
    return tree_map(_leaf_to_engine, values)


def _leaf_to_engine(value: Any) -> Any:
    index = npu_index(value)
    if index is None:
        return value
    device = engines.current().device(index)
    if isinstance(value, torch.device):
        return device
    alias = moved(value, device) if isinstance(value, FakeTensor) else core.engine_alias(value)
    # Inductor keeps notes on tensors, such as which are frozen weights.
    vars(alias).update({name: note for name, note in vars(value).items() if name[:4] == "_is_"})
    return alias
