"""The cpu engine's kernels.

The forward pass is C++ of ours, in cpp/. The backward pass is PyTorch's, on rectangles of scores
that are full, or causal from their top left. Given the whole result, it yields exactly a
rectangle's share of the gradients.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anynpu.native import core
from anynpu.ops.attention import reference
from anynpu.ops.attention.description import Attention, Backward, Gradients
from anynpu.ops.attention.spans import Span, spans_of, suits_pytorch
from anynpu.ops.core import cpp


def _fields(names: str) -> Callable[[Attention], tuple[Any, ...]]:
    return operator.itemgetter(*map(Attention._fields.index, names.split()))


_before_key_lengths = _fields("out lse query key value scale packed query_lengths")
_after_key_lengths = _fields(
    """key_limit block_table query_rope key_rope before after from_end hidden bias sinks key_scale
    value_scale query_scale score_scale key_padding maxima totals bias_scale"""
)


def accepts(call: Attention) -> bool:
    return call.bands is None and not call.has_dropout


def attend(call: Attention) -> None:
    lengths = call.key_lengths
    on_host, on_device = ((), lengths) if isinstance(lengths, Tensor) else (lengths, None)
    _operator()((*_before_key_lengths(call), on_host, on_device, *_after_key_lengths(call)))


# With npu tensors, the core forwards the operator as one task, which needs no Python.
submit = attend


@functools.cache
def _operator() -> Callable[[tuple[Any, ...]], None]:
    cpp.load()
    return core.Procedure("anynpu::attend").call


class _Rectangle(NamedTuple):
    span: Span
    rows: slice  # of that sequence, like `keys`
    keys: slice
    is_causal: bool

    def of_queries(self, tensor: Tensor) -> Tensor:
        return tensor[:, self.span.first_query :][:, self.rows]

    def of_keys(self, tensor: Tensor) -> Tensor:
        return tensor[:, self.span.first_key :][:, self.keys]


def backward(call: Attention, given: Backward) -> Gradients:
    spans = spans_of(call)
    if not suits_pytorch(call, spans):
        return reference.backward(call, given)
    rectangles = list(_rectangles(spans if call.packed else spans[:1]))
    everything = (slice(0, call.query.size(1)), slice(0, call.key.size(1)))
    if len(rectangles) == 1 and (rectangles[0].rows, rectangles[0].keys) == everything:
        return _share(call, given, rectangles[0])
    gradients = [torch.zeros_like(each, dtype=torch.float32) for each in call.inputs]
    for each in rectangles:
        cuts = (each.of_queries, each.of_keys, each.of_keys)
        for whole, cut, share in zip(gradients, cuts, _share(call, given, each), strict=True):
            cut(whole).add_(share)
    return gradients


def _rectangles(spans: tuple[Span, ...]) -> Iterator[_Rectangle]:
    for span in spans:
        # Every query sees the keys before the corner, and the rows above the top see none.
        corner = span.keys if span.is_full else max(span.highest, 0)
        top, end = max(-span.highest, 0), min(span.queries + span.highest, span.keys)
        if corner and span.queries:
            yield _Rectangle(span, slice(0, span.queries), slice(0, corner), False)
        if corner < end and top < span.queries:
            yield _Rectangle(span, slice(top, span.queries), slice(corner, end), True)


def _share(call: Attention, given: Backward, rectangle: _Rectangle) -> Gradients:
    query, key, value = call.inputs
    size, value_size = query.size(3), value.size(3)

    def operand(tensor: Tensor) -> Tensor:
        """The kernel reads whole heads, all of one size, and sums gradients in their type."""
        if tensor.size(3) < size:
            tensor = F.pad(tensor, (0, size - value_size))
        return (tensor if tensor.stride(3) == 1 else tensor.contiguous()).float().transpose(1, 2)

    mask = None
    if call.hidden is not None:
        hidden = call.hidden[:, :, rectangle.rows, rectangle.keys].bool()
        mask = given.lse.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *(operand(rectangle.of_queries(each)) for each in (given.grad, query)),
        *(operand(rectangle.of_keys(each)) for each in (key, value)),
        operand(rectangle.of_queries(call.out)),
        rectangle.of_queries(given.lse.mT).mT,
        dropout_p=0.0,
        is_causal=rectangle.is_causal,
        attn_mask=mask,
        scale=call.scale,
    )
    query, key, value = (each.transpose(1, 2) for each in gradients)
    return query, key, value[..., :value_size]
