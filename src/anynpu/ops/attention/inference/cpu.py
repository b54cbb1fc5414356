"""Attention on the `cpu` engine."""

from anynpu.ops.attention.inference import reference
from anynpu.ops.attention.inference.description import Attention
from anynpu.ops.attention.inference.launch import submit_as_task


def accepts(call: Attention) -> bool:
    return call.is_common


def submit(call: Attention) -> None:
    submit_as_task(reference.attend, call)
