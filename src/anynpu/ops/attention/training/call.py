"""A checked call of training attention, and its description."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anynpu.native import core
from anynpu.ops.attention import layouts
from anynpu.ops.attention.description import UNBOUNDED, Attention, Band, memo_of

NO_LIMIT = 2**31 - 1
ALIBI_ROWS = 1024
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

    def blocks(self) -> list[int]:
        """The lengths of packed queries, and then how many tokens follow the last sequence."""
        assert self.query_lengths is not None
        return [*self.query_lengths, self.query.size(0) - sum(self.query_lengths)]

    def alibi_places(self) -> Tensor | None:
        """If `pse` is only the last rows of a causal ALiBi table, where each score's lies in them.

        That table depends only on `i - j`, so its earlier rows are those rows, shifted.
        """
        if self.pse is None or self.pse.size(2) != ALIBI_ROWS:
            return None
        if (length := max(self.query_lengths or self.sizes()[1:2])) <= ALIBI_ROWS:
            return None
        j = torch.arange(length, device=self.pse.device)
        shift = (length - 1 - (i := j.unsqueeze(1))) // ALIBI_ROWS * ALIBI_ROWS
        return (i + shift + ALIBI_ROWS - length) * length + (j + shift).clamp_(max=length - 1)

    def describe(self, out: Tensor, **statistics: Any) -> Attention:
        query = layouts.to_bsnd(self.query, self.layout, self.heads)
        batch, rows, _, size = query.shape
        shared = self.key.size(-1) // size  # read only if the layout has an H
        key, value = (layouts.to_bsnd(t, self.layout, shared) for t in (self.key, self.value))
        queries = tuple(self.query_lengths or [rows] * batch)
        keys = tuple(self.key_lengths or [key.size(1)] * batch)
        band, bias = self._band(queries, keys), self.pse
        if bias is not None and (places := self.alibi_places()) is not None:
            bias = bias.flatten(2)[:, :, places]
        if self.query_lengths and (spare := rows - sum(queries)):  # of no sequence, so with no keys
            queries, keys = (*queries, spare), (*keys, 0)
            band |= {"bands": (*band["bands"], Band(0, 0))} if "bands" in band else {}
        return Attention(
            out=layouts.to_bsnd(out, self.layout, self.heads),
            lse=None,
            query=query,
            key=key.unsqueeze(3),
            value=value.unsqueeze(3),
            scale=self.scale,
            packed=self.layout == "TND",
            query_lengths=queries,
            key_lengths=keys,
            key_limit=key.size(1),
            hidden=None if self.hidden is None else self.hidden.view(torch.uint8),
            bias=bias,
            bias_scale=self.scale,
            sinks=self.sink,
            dropout_mask=self.dropout_mask,
            dropout_key=self.dropout_key,
            keep_prob=self.keep_prob,
            memo=memo_of(core.signature_of((*self, bias))),
            **band,
            **statistics,
        )

    def _band(self, queries: Sequence[int], keys: Sequence[int]) -> dict[str, Any]:
        """Fields of the description."""
        before, after = (max(-UNBOUNDED, min(n, UNBOUNDED)) for n in (self.before, self.after))
        if self.mode == MASK:
            return {}
        if self.mode < PREFIX:
            is_causal = self.mode in (TOP_LEFT, BOTTOM_RIGHT)
            reach = {"after": 0} if is_causal else {"before": before, "after": after}
            return {"from_end": self.mode >= BOTTOM_RIGHT, **reach}
        shifts = [k - q for q, k in zip(queries, keys, strict=True)]
        bands = [
            Band(-UNBOUNDED, 0 if self.mode == FIRST_IS_BAND else shift, prefix)
            for shift, prefix in zip(shifts, self.prefix or [0] * len(shifts), strict=True)
        ]
        if self.mode >= LAST_IS_BAND and (used := [b for b, n in enumerate(queries) if n]):
            b = used[-1 if self.mode == LAST_IS_BAND else 0]
            bands[b] = Band(shifts[b] - before, shifts[b] + after)
        return {"bands": tuple(bands)}
