"""What every attention kernel is asked, and what it answers."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anynpu.ops.attention import layouts

UNBOUNDED = 2**31 - 1
# The values of `sparse_mode`.
MASK_AND_BAND, MASK, TOP_LEFT, BOTTOM_RIGHT, BAND = range(5)
PREFIX, PREFIX_TEMPLATE, LAST_IS_BAND, FIRST_IS_BAND = range(5, 9)


class Call(NamedTuple):
    """The arguments of the engine kernels, checked. Stored packages know them by name."""

    query: Tensor
    key: Tensor
    value: Tensor
    # These two are (B or 1, N or 1, Sq or 1, Skv). A packed sequence uses the top-left corner.
    pse: Tensor | None
    hidden: Tensor | None
    sink: Tensor | None
    # With dropout, one of these: a bit for each score, or two int64 from which to hash those.
    dropout_mask: Tensor | None
    dropout_key: Tensor | None
    heads: int
    layout: str
    query_lengths: Sequence[int] | None
    key_lengths: Sequence[int] | None
    mode: int
    before: int
    after: int
    prefix: Sequence[int] | None
    scale: float
    keep_prob: float

    def sizes(self) -> tuple[int, int, int]:
        """B, Sq and Skv. If the sequences are packed, B is 1."""
        batch, queries, _, _ = layouts.bsnd_shape(self.query, self.layout, self.heads)
        return batch, queries, layouts.bsnd_shape(self.key, self.layout, 1)[1]

    def inputs(self) -> list[Tensor]:
        """Query, key and value as BSND."""
        query = layouts.to_bsnd(self.query, self.layout, self.heads)
        shared = self.key.size(-1) // query.size(3)  # read only if the layout has an H
        return [query, *(layouts.to_bsnd(t, self.layout, shared) for t in (self.key, self.value))]


class Span(NamedTuple):
    """A sequence. Its query i sees key j if i + lowest <= j <= i + highest, or if j < prefix."""

    entry: int  # of the batch
    first_query: int
    queries: int
    first_key: int
    keys: int
    lowest: int
    highest: int
    prefix: int
    first_score: int  # among all that `dropout_mask` covers

    @property
    def rows(self) -> slice:
        return slice(self.first_query, self.first_query + self.queries)

    @property
    def is_open_behind(self) -> bool:
        """Whether `highest` alone says what is seen."""
        return self.lowest <= 1 - self.queries and not self.prefix

    @property
    def is_full(self) -> bool:
        return self.is_open_behind and self.highest >= self.keys - 1

    def keys_seen(self, first_row: int, end_row: int) -> range:
        first = 0 if self.prefix else max(first_row + self.lowest, 0)
        return range(first, min(max(end_row + self.highest, self.prefix), self.keys))


class Problem(NamedTuple):
    call: Call
    query: Tensor  # (B, Sq, N, D). If the sequences are packed, B is 1
    key: Tensor  # (B, Skv, Nkv, D)
    value: Tensor  # (B, Skv, Nkv, Dv)
    spans: tuple[Span, ...]

    @classmethod
    def of(cls, call: Call) -> "Problem":
        query, key, value = call.inputs()
        batch, packed = query.size(0), call.query_lengths is not None
        queries = tuple(call.query_lengths or [query.size(1)] * batch)
        keys = tuple(call.key_lengths or [key.size(1)] * batch)
        band = (call.mode, call.before, call.after, tuple(call.prefix or ()))
        return cls(call, query, key, value, _spans(queries, keys, packed, call.heads, *band))

    @property
    def is_packed(self) -> bool:
        return self.call.query_lengths is not None

    @property
    def is_empty(self) -> bool:
        return not (self.query.numel() and self.key.numel())

    @property
    def has_dropout(self) -> bool:
        return self.call.dropout_mask is not None or self.call.dropout_key is not None

    @property
    def suits_pytorch(self) -> bool:
        """Its kernels may scale after they mask, which only a positive scale survives."""
        is_plain = self.call.pse is None and not self.has_dropout and self.call.scale > 0
        return is_plain and all(span.is_open_behind for span in self.spans)


class Forward(NamedTuple):
    """To be filled. A query that sees nothing, not even a sink, gets 0, -inf and 0."""

    out: Tensor  # (B, Sq, N, Dv)
    maxima: Tensor  # (B, N, Sq), float32: the largest score
    totals: Tensor  # likewise: the sum of exp(score - largest)


class Backward(NamedTuple):
    grad: Tensor  # (B, Sq, N, Dv)
    out: Tensor
    lse: Tensor  # (B, N, Sq), float32, and +inf where nothing was seen
    grad_pse: Tensor | None  # float32 zeros to add to, if it is wanted

    def mean_grad_weights(self) -> Tensor:
        """(B, N, Sq): the mean gradient of a query's weights, by those weights."""
        return torch.linalg.vecdot(self.grad.float(), self.out.float()).mT.contiguous()


Gradients = Sequence[Tensor]  # of the query, key and value, as BSND


@functools.lru_cache(64)
def _spans(
    query_lengths: tuple[int, ...],
    key_lengths: tuple[int, ...],
    packed: bool,
    heads: int,
    mode: int,
    before: int,
    after: int,
    prefixes: tuple[int, ...],
) -> tuple[Span, ...]:
    modes = [mode] * len(query_lengths)
    if mode in (LAST_IS_BAND, FIRST_IS_BAND):
        modes = [BOTTOM_RIGHT if mode == LAST_IS_BAND else TOP_LEFT] * len(modes)
        if used := [index for index, length in enumerate(query_lengths) if length]:
            modes[used[-1 if mode == LAST_IS_BAND else 0]] = BAND
    spans = []
    first_query = first_key = first_score = 0
    for index, (queries, keys) in enumerate(zip(query_lengths, key_lengths, strict=True)):
        surplus = keys - queries
        band = {
            MASK_AND_BAND: (-before, after),
            MASK: (-queries, keys),
            TOP_LEFT: (-queries, 0),
            BAND: (surplus - before, surplus + after),
        }.get(modes[index], (-queries, surplus))
        lowest, highest = (min(max(each, -queries), keys) for each in band)
        prefix = prefixes[index] if prefixes else 0
        place = (0, first_query, queries, first_key) if packed else (index, 0, queries, 0)
        spans.append(Span(*place, keys, lowest, highest, prefix, first_score))
        first_query, first_key = first_query + queries, first_key + keys
        first_score += heads * queries * keys
    return tuple(spans)
