"""A description's tensors as the kernels take them: an address and strides."""

from typing import NamedTuple

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from anynpu.ops.attention.inference.description import Attention


class Rows(NamedTuple):
    data: Tensor
    batch: int
    row: int
    head: int
    channel: int


class Keys(NamedTuple):
    data: Tensor
    block: int
    row: int
    head: int
    run: int
    channel: int


class Results(NamedTuple):
    """What it takes to finish a row."""

    out: Rows
    lse: Rows | None
    sinks: Rows | None


class Inputs(NamedTuple):
    query: Rows
    query_rope: Rows | None
    key: Keys
    value: Keys
    key_rope: Keys | None
    hidden: Rows | None
    bias: Rows | None
    key_scale: Rows | None
    value_scale: Rows | None
    query_scale: Rows | None
    score_scale: Tensor | None
    key_padding: Tensor | None


class Scratch(NamedTuple):
    """Where the parts of split items wait to be merged."""

    parts: Tensor  # for each item, its first slot and how many it has
    sums: Tensor  # for each row of a slot, its highest score and its total weight
    weighted: Tensor


def results_of(call: Attention) -> Results:
    lse = None if call.lse is None else _rows_of(call.lse.unsqueeze(3))
    sinks = None if call.sinks is None else _rows_of(call.sinks[None, None, :, None])
    return Results(_rows_of(call.out), lse, sinks)


def inputs_of(call: Attention) -> Inputs:
    hidden = bias = query_scale = None
    if call.hidden is not None:
        batch, row, column = _strides(call.hidden)
        hidden = Rows(call.hidden, batch, row, 0, column)
    if call.bias is not None:
        batch, head, row, column = _strides(call.bias)
        bias = Rows(call.bias, batch, row, head, column)
    if call.query_scale is not None:
        query_scale = _rows_of(call.query_scale.unsqueeze(3))
    return Inputs(
        _rows_of(call.query),
        _rows(call.query_rope),
        Keys(call.key, *_strides(call.key)),
        Keys(call.value, *_strides(call.value)),
        None if call.key_rope is None else Keys(call.key_rope, *_strides(call.key_rope)),
        hidden,
        bias,
        _rows(call.key_scale),
        _rows(call.value_scale),
        query_scale,
        call.score_scale,
        call.key_padding,
    )


def can_copy_in_bulk(keys: Tensor) -> bool:
    """Whether the tensor memory accelerator can read these keys or values."""
    *outer, _, inner = keys.stride()
    offsets = (keys.data_ptr(), *(stride * keys.element_size() for stride in outer))
    return keys.size(3) == 1 and inner == 1 and all(each and each % 16 == 0 for each in offsets)


def in_bulk(keys: Tensor, rows: int, width: int) -> TensorDescriptor:
    (*shape, _, size), (*strides, _, _) = keys.shape, keys.stride()
    return TensorDescriptor(keys, [*shape, size], [*strides, 1], [1, rows, 1, width])


def _rows(tensor: Tensor | None) -> Rows | None:
    return None if tensor is None else _rows_of(tensor)


def _rows_of(tensor: Tensor) -> Rows:
    return Rows(tensor, *_strides(tensor))


def _strides(tensor: Tensor) -> list[int]:
    """An axis of size 1 is shared by all."""
    return [
        step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]
