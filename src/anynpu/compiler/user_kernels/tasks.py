"""Puts a kernel's launch on its stream, as one task."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from anynpu.native import core

_Rebuild = Callable[[Iterator[Any]], Any]


def tensors_in(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, tuple):
            yield from tensors_in(argument)
        elif isinstance(argument, (TensorWrapper, TensorDescriptor)):
            yield from tensors_in([argument.base])


def npu_of(kernel: str, arguments: Iterable[Any]) -> int | None:
    """The index of the npu that all the tensors are on. None if no tensor is on any."""
    devices = {tensor.device for tensor in tensors_in(arguments)}
    if not any(device.type == "npu" for device in devices):
        return None
    if len(devices) > 1:
        raise ValueError(
            f"The Triton kernel {kernel} takes tensors of one npu, but got tensors on "
            f"{' and '.join(sorted(map(str, devices)))}."
        )
    return devices.pop().index


def submit(kernel: str, device: int, run: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """`run` gets the arguments with engine tensors. Returns its result, or None if it must wait."""
    leaves: list[Any] = []
    rebuilds = {name: _take_apart(value, leaves) for name, value in arguments.items()}
    result = None

    def run_on_engine(values: list[Any]) -> list[Any]:
        nonlocal result
        remaining = iter(values)
        result = run({name: rebuild(remaining) for name, rebuild in rebuilds.items()})
        return []

    # A signature does not say which pointers are written through.
    writes = range(sum(isinstance(leaf, Tensor) for leaf in leaves))
    task = core.Task(run_on_engine, device, writes, (), lambda _: [], name=f"triton::{kernel}")
    task.submit(leaves)
    return result


def is_engine_capturing() -> bool:
    """Inside a task that CUDA is capturing, nothing runs, and so nothing can be timed."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _take_apart(argument: Any, leaves: list[Any]) -> _Rebuild:
    """The result holds no tensor, since a graph keeps its tasks for longer than their memory."""
    if isinstance(argument, tuple):
        parts = [_take_apart(part, leaves) for part in argument]
        make = getattr(type(argument), "_make", tuple)
        return lambda values: make([part(values) for part in parts])
    if isinstance(argument, TensorWrapper):
        base, dtype = _take_apart(argument.base, leaves), argument.dtype
        return lambda values: TensorWrapper(base(values), dtype)
    if isinstance(argument, TensorDescriptor):
        base = _take_apart(argument.base, leaves)
        # A config's pre_hook changes the block shape in place before each launch.
        fields = {name: copy.copy(each) for name, each in vars(argument).items() if name != "base"}
        return lambda values: TensorDescriptor(base(values), **fields)
    leaves.append(argument)
    return next
