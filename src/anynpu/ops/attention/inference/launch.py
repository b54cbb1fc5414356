"""Puts a call on its stream, as one task."""

from collections.abc import Callable
from typing import Any

from anynpu.native import core
from anynpu.ops.attention.inference import reference
from anynpu.ops.attention.inference.description import Attention

# An update may replace a launch only with one of the same name, whichever kernel each one has.
_TASK_NAME = "anynpu::attend"


def launch(call: Attention) -> None:
    """Takes npu tensors."""
    _submit(reference.attend, call)


def _submit(attend: Callable[[Attention], None], call: Attention) -> None:
    def run(values: list[Any]) -> list[Any]:
        attend(Attention._make(values))
        return []

    writes = (0,) if call.lse is None else (0, 1)
    task = core.Task(run, call.out.get_device(), writes, (), lambda _: [], name=_TASK_NAME)
    task.submit(list(call))
