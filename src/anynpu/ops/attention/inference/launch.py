"""Puts a call on its stream, as one task."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, Protocol

from anynpu import engines
from anynpu.graphs import resident
from anynpu.native import core
from anynpu.ops.attention.inference import reference
from anynpu.ops.attention.inference.description import Attention

# An update may replace a launch only with one of the same name, whichever kernel each one has.
_TASK_NAME = "anynpu::attend"


class Kernels(Protocol):
    """An engine's module of kernels. Both functions take npu tensors."""

    def accepts(self, call: Attention) -> bool: ...
    def submit(self, call: Attention) -> None: ...


@functools.cache
def kernels() -> Kernels:
    """Imported on first use, since Triton and a build take time."""
    return importlib.import_module(f"{__package__}.{engines.current().name}")


def launch(call: Attention) -> None:
    """Takes npu tensors."""
    if not kernels().accepts(call):
        return submit_as_task(reference.attend, call)
    # Packed keys' lengths also say where each sequence starts, so they cannot change unseen.
    if isinstance(call.key_lengths, tuple) and (call.block_table is not None or not call.packed):
        placed = resident.place(call.key_lengths, call.key_limit)
        call = call if placed is None else call._replace(key_lengths=placed)
    kernels().submit(call)


def submit_as_task(attend: Callable[[Attention], None], call: Attention) -> None:
    """`attend` gets engine tensors."""

    def run(values: list[Any]) -> list[Any]:
        attend(Attention._make(values))
        return []

    writes = (0,) if call.lse is None else (0, 1)
    task = core.Task(run, call.out.get_device(), writes, (), lambda _: [], name=_TASK_NAME)
    task.submit(list(call))
