"""A description's tensors as the kernels take them: an address and strides.

Note [Nested tuples]
Triton 3.6 forgets a stride of 1 in a nested tuple, unless a constant follows it in the outer one.
So each outer tuple ends with a field that is always None.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from anynpu.engines.cuda import constants
from anynpu.native import core
from anynpu.ops.attention import dropout
from anynpu.ops.attention.description import Attention
from anynpu.ops.attention.spans import Span, spans_of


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


class Dropout(NamedTuple):
    source: Tensor  # the mask or the key. Triton 3.6 cannot compare a tuple that holds None
    threshold: int
    boost: float  # of the weights that are kept
    heads: int
    stored_queries: int


class Results(NamedTuple):
    """What it takes to finish a row."""

    out: Rows
    lse: Rows | None = None
    maxima: Rows | None = None
    totals: Rows | None = None
    sinks: Rows | None = None
    end: None = None  # see Note [Nested tuples]


class Inputs(NamedTuple):
    bias_scale: float | None
    spans: Tensor | None  # whose bands then stand for `before` and `after`
    dropout: Dropout | None
    query: Rows
    key: Keys
    value: Keys
    query_rope: Rows | None = None
    key_rope: Keys | None = None
    hidden: Rows | None = None
    bias: Rows | None = None
    key_scale: Rows | None = None
    value_scale: Rows | None = None
    query_scale: Rows | None = None
    score_scale: Rows | None = None
    key_padding: Rows | None = None
    end: None = None


class Scratch(NamedTuple):
    """Where the parts of split items wait to be merged."""

    data: Tensor  # starts with the weighted values of each row of a slot
    sums: int  # from here on, each such row's highest score and total weight
    parts: int  # and from here on, each item's first slot and how many it has


# Its place among the operands, its tensor's in the description, its class, and its strides.
_Operand = tuple[int, int, Any, tuple[int, ...]]


class Strides:
    """Those of a description's tensors, with which it makes operands of any that is like it."""

    def __init__(self, call: Attention) -> None:
        self._inputs = self._of(call, Inputs, Inputs._fields.index("query"))
        self._results = self._of(call, Results, 0)

    def inputs(self, call: Attention) -> Inputs:
        drops, spans = dropout_of(call), None
        if drops or call.bands:
            spans = table_of_spans(spans_of(call), call.out.device)
        bias_scale = None if call.bias is None else call.bias_scale
        return self._bound(call, Inputs, self._inputs, bias_scale, spans, drops)

    def results(self, call: Attention) -> Results:
        return self._bound(call, Results, self._results)

    @staticmethod
    def _of(call: Attention, outer: Any, first: int) -> list[_Operand]:
        found = []
        for place, name in enumerate(outer._fields[first:-1], first):
            if (tensor := getattr(call, name)) is None:
                continue
            if name in ("hidden", "bias"):
                tensor = tensor.transpose(1, 2)
            elif tensor.dim() < 4:  # the last axis is that of the heads
                tensor = tensor[(None,) * (3 - tensor.dim())].unsqueeze(3)
            kind = Keys if tensor.dim() == 5 else Rows
            found.append((place, Attention._fields.index(name), kind, tuple(_strides(tensor))))
        return found

    @staticmethod
    def _bound(call: Attention, outer: Any, operands: list[_Operand], *first: Any) -> Any:
        """A named tuple's own constructor is Python, and takes twice as long."""
        fields = [None] * len(outer._fields)
        fields[: len(first)] = first
        for place, source, kind, strides in operands:
            fields[place] = tuple.__new__(kind, (call[source], *strides))
        return tuple.__new__(outer, fields)


def rows_of(tensor: Tensor) -> Rows:
    return Rows(tensor, *_strides(tensor))


def dropout_of(call: Attention) -> Dropout | None:
    source = call.dropout_key if call.dropout_mask is None else call.dropout_mask
    if source is None:
        return None
    (_, rows, heads, _), least = call.query.shape, dropout.threshold(call.keep_prob)
    return Dropout(source, least, 1 / call.keep_prob, heads, rows)


def table_of_spans(spans: tuple[Span, ...], device: torch.device) -> Tensor:
    core.keep_for_kernels(table := _uploaded(spans, device))
    return table


def suits_tma(keys: Tensor) -> bool:
    *outer, _, inner = keys.stride()
    offsets = (keys.data_ptr(), *(stride * keys.element_size() for stride in outer))
    return keys.size(3) == 1 and inner == 1 and all(each and each % 16 == 0 for each in offsets)


def for_tma(keys: Tensor, rows: int, width: int) -> TensorDescriptor:
    (*shape, _, size), (*strides, _, _) = keys.shape, keys.stride()
    return TensorDescriptor(keys, [*shape, size], [*strides, 1], [1, rows, 1, width])


@functools.lru_cache(64)
def _uploaded(spans: tuple[Span, ...], device: torch.device) -> Tensor:
    return constants.upload(np.array(spans, np.int64), device)


def _strides(tensor: Tensor) -> list[int]:
    """An axis of size 1 is shared by all."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return [step if size > 1 else 0 for size, step in steps]
