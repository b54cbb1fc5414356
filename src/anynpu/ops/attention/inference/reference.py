"""The definition of attention, in plain PyTorch. It also runs the forms that have no kernel.

It holds one sequence's keys at a time in float32, and the scores of a few of its queries. It reads
nothing back from a GPU that is being captured, so lengths and paddings may be tensors.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from anynpu.ops.attention.inference.description import Attention

_SCORES_AT_ONCE = 2**23


class _Keys(NamedTuple):
    """A sequence's prefix and stored keys, with a column for each."""

    key: Tensor  # (columns, G, D), with the rope at its end
    value: Tensor  # (columns, G, Dv), and 0 where not valid
    position: Tensor  # (columns,): j
    valid: Tensor  # (columns,)
    length: int | Tensor  # how many are valid
    is_broken: bool | Tensor  # by a block, length or padding that points outside the storage


def attend(call: Attention) -> None:
    """Takes tensors of the engine."""
    if isinstance(call.key_lengths, Tensor) and call.key_lengths.is_cpu:  # free to read
        call = call._replace(key_lengths=tuple(call.key_lengths.tolist()))
    _check_contents(call)
    starts = list(itertools.accumulate(call.query_lengths, initial=0))
    for b, queries in enumerate(call.query_lengths):
        entry, first, rows = (0, starts[b], queries) if call.packed else (b, 0, call.query.size(1))
        keys = _keys_of(call, b)
        start = _start(call.query_padding, rows, queries)
        step = max(1, _SCORES_AT_ONCE // max(1, call.query.size(2) * len(keys.key)))
        for low in range(0, rows, step):
            high = min(low + step, rows)
            where = entry, slice(first + low, first + high)
            row = torch.arange(low, high, device=call.query.device)
            scores = _scores(call, b, where, row, keys)
            scores.masked_fill_(~_visible(call, b, row, row - start, keys), -math.inf)
            out, lse = _weigh(call, scores, keys.value)
            is_broken = torch.zeros_like(row, dtype=torch.bool) | keys.is_broken | (start < 0)
            call.out[where] = _rounded(call, out.masked_fill_(is_broken[:, None, None], math.nan))
            if call.lse is not None:
                call.lse[where] = lse.masked_fill_(is_broken[:, None], math.nan)


def _scores(call: Attention, b: int, where: tuple[int, slice], row: Tensor, keys: _Keys) -> Tensor:
    """(N, rows, columns)"""
    query = call.query[where].float()
    if call.query_rope is not None:
        query = torch.cat([query, call.query_rope[where].float()], -1)
    grouped = query.unflatten(1, (keys.key.size(1), query.size(1) // keys.key.size(1)))
    scores = torch.einsum("ighd,jgd->ghij", grouped, keys.key).flatten(0, 1) * call.scale
    if call.query_scale is not None:
        scores *= call.query_scale[where].T.unsqueeze(-1)
    if call.score_scale is not None:
        scores *= call.score_scale
    if call.bias is not None:
        scores += _entry(call.bias, b)[:, row, : len(keys.key)]
    return scores


def _visible(call: Attention, b: int, row: Tensor, position: Tensor, keys: _Keys) -> Tensor:
    """(rows, columns)"""
    queries = call.query_lengths[b]
    i, j = position.unsqueeze(1), keys.position
    diagonal = i + (keys.length - queries if call.from_end else 0)
    visible = (i >= 0) & (i < queries) & keys.valid
    visible &= (diagonal - call.before <= j) & (j <= diagonal + call.after)
    if call.hidden is not None:
        visible &= _entry(call.hidden, b)[row, : len(j)] == 0
    if call.tree is not None and queries:
        if call.packed:
            earlier = sum(length * length for length in call.query_lengths[:b])
            tree = call.tree[earlier : earlier + queries * queries].view(queries, queries)
        else:
            tree = call.tree[b]
        node = j - (keys.length - queries)
        visible &= (node < 0) | (tree[i.clamp(0, queries - 1), node.clamp(0, queries - 1)] == 0)
    return visible


def _weigh(call: Attention, scores: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax and the sum of values: (rows, N, Dv), and the log-sum-exp, (rows, N)."""
    heads, rows, _ = scores.shape
    is_empty = (scores == -math.inf).all(-1)
    sinks = scores.new_full((heads,), -math.inf) if call.sinks is None else call.sinks.float()
    scores = torch.cat([scores, sinks[:, None, None].expand(heads, rows, 1)], -1)
    highest = scores.amax(-1).masked_fill_(is_empty, 0)
    weights = scores.sub_(highest.unsqueeze(-1)).exp_()
    total = weights.sum(-1)
    weights = weights[..., :-1]
    if call.weight_scale is not None:
        weights = _int8(weights * call.weight_scale)
    grouped = weights.unflatten(0, (value.size(1), heads // value.size(1)))
    out = torch.einsum("ghij,jgd->ighd", grouped, value).flatten(1, 2) / total.T.unsqueeze(-1)
    lse = (highest + total.log()).masked_fill_(is_empty, math.inf)
    return out.masked_fill_(is_empty.T.unsqueeze(-1), 0), lse.T


def _rounded(call: Attention, out: Tensor) -> Tensor:
    if out.size(-1) != call.out.size(-1):  # heads of no elements
        return out.new_zeros(())
    if call.out_scale is not None:
        out = out * call.out_scale + (0 if call.out_offset is None else call.out_offset)
    if call.out.dtype == torch.int8:
        return _int8(out)
    largest = torch.finfo(call.out.dtype).max
    return out.clamp(-largest, largest) if call.out.element_size() == 1 else out


def _keys_of(call: Attention, b: int) -> _Keys:
    length, rows = call.key_lengths[b], call.key.size(1)
    start = _start(call.key_padding, rows, length)
    # With `start` or `length` on the device, any stored key may turn out to be valid.
    stored = length if isinstance(length, int) and isinstance(start, int) else call.key_limit
    column = torch.arange(stored, device=call.key.device)
    position = column - start
    valid = (position >= 0) & (position < length) & (start >= 0)
    is_broken = (length < 0) | (length > stored) | ((start < 0) & (call.query.size(1) != 1))

    slot: tuple[int | Tensor, Tensor]
    if call.block_table is not None:
        block = call.block_table[b, column // rows]
        slot = block.clamp(0, call.key.size(0) - 1), column % rows
        is_broken = is_broken | (valid & (block != slot[0])).any()
    else:
        slot = (0, column + sum(call.key_lengths[:b])) if call.packed else (b, column)

    prefix = 0 if call.key_prefix is None else call.key_prefix.size(1)
    position = torch.cat([torch.arange(prefix, device=column.device), position + prefix])
    valid = torch.cat([valid.new_ones(prefix), valid])

    def by_column(factor: Tensor) -> Tensor:
        return factor[slot] if call.scales_by_slot else _entry(factor, b)[: len(valid)]

    def read(
        tensor: Tensor, first: Tensor | None, scale: Tensor | None, offset: Tensor | None
    ) -> Tensor:
        numbers = _numbers(tensor[slot])
        if first is not None:
            numbers = torch.cat([_numbers(first[0]), numbers])
        if offset is not None:
            numbers = numbers + by_column(offset)
        if scale is not None:
            numbers = numbers * by_column(scale)
        return numbers.masked_fill(~valid[:, None, None], 0)

    key = read(call.key, call.key_prefix, call.key_scale, call.key_offset)
    if call.key_rope is not None:
        key = torch.cat([key, _numbers(call.key_rope[slot])], -1)
    value = read(call.value, call.value_prefix, call.value_scale, call.value_offset)
    return _Keys(key, value, position, valid, prefix + length, is_broken)


def _check_contents(call: Attention) -> None:
    """Raises for what would otherwise come out as NaN, wherever looking costs no capture."""
    if call.query.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    for name, padding, tensor, lengths in (
        ("query_padding_size", call.query_padding, call.query, call.query_lengths),
        ("kv_padding_size", call.key_padding, call.key, call.key_lengths),
    ):
        if padding is None or call.query.size(1) == 1:
            continue
        longest = max(map(int, lengths), default=0)
        if _start(padding, tensor.size(1), longest) < 0:
            raise RuntimeError(
                f"attention: {name} plus a sequence's length must be at most the {tensor.size(1)} "
                f"rows that are stored, but they are {int(padding)} and {longest}"
            )
    if call.block_table is None or call.query.is_cuda:
        return
    blocks, rows = call.key.shape[:2]
    for b, length in enumerate(map(int, call.key_lengths)):
        if not 0 <= length <= call.key_limit:
            raise RuntimeError(
                f"attention: a sequence must have from 0 to {call.key_limit} keys, but sequence "
                f"{b} has {length}"
            )
        for column, block in enumerate(call.block_table[b, : -(-length // rows)].tolist()):
            if not 0 <= block < blocks:
                raise RuntimeError(
                    f"attention: block_table[{b}, {column}] must be one of the pool's {blocks} "
                    f"blocks, but is {block}"
                )


def _start(padding: Tensor | None, stored: int, length: int | Tensor) -> int | Tensor:
    return 0 if padding is None else stored - padding[0].clamp(min=0) - length


def _entry(tensor: Tensor, b: int) -> Tensor:
    return tensor[b if len(tensor) > 1 else 0]


def _numbers(stored: Tensor) -> Tensor:
    """(..., D / c, c) of any type to float32 (..., D)."""
    stored = stored.flatten(-2)
    if stored.dtype == torch.int32:
        # Each nibble goes to the top, and comes back down with its sign.
        lift = torch.arange(28, -1, -4, dtype=torch.int32, device=stored.device)
        stored = ((stored.unsqueeze(-1) << lift) >> 28).flatten(-2)
    return stored.float()


def _int8(numbers: Tensor) -> Tensor:
    return numbers.round().clamp(-128, 127)
