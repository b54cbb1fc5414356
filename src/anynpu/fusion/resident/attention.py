"""Attention of a few queries, as a stage of a resident kernel."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import torch

from anynpu.fusion.form import Buffer, Op, PagedAttention
from anynpu.fusion.passes import attention
from anynpu.fusion.passes.formulas import Term, apply
from anynpu.fusion.resident import form
from anynpu.fusion.resident.definitions import (
    Attending,
    Node,
    by_formula,
    has_vectors,
    require,
    scratch,
)
from anynpu.fusion.tape import Tape
from anynpu.fusion.views import View
from anynpu.fusion.work import Launch

_MOST_QUERIES = 8
_LARGEST_HEAD = 128
# A block reads this many bytes in one round trip, so smaller splits would only be more to merge.
_SPLIT_BYTES = 2**16
_MOST_SPLITS = 16
# Of one key head. With room for more, one long sequence could keep all the other blocks waiting.
_LARGEST_ITEM = 2**19


def dense(launch: Launch, tape: Tape, processors: int) -> Iterator[Node]:
    given, out = launch.arguments, launch.writes[0]
    require(attention.is_plain_sdpa(launch, tape), "it is causal or random, or keeps statistics")
    query, key, value = given["query"], given["key"], given["value"]
    if repeats := repeats_for(launch, tape):
        key, value = (each.reads[0].along(0, 1, 3, 4) for each in repeats)
    if not (key.strides[1] or value.strides[1]):  # one head, expanded
        key, value = key.narrow(1, 0, 1), value.narrow(1, 0, 1)
    scale, bias = attention.scale_and_bias(launch)
    stage = _stage(query, key, value, out, scale)
    stage = dataclasses.replace(stage, bias_strides=bias.strides if bias else None)
    return _nodes(stage, [query, key, value], out, [bias] if bias else [], processors)


def repeats_for(launch: Launch, tape: Tape) -> list[Launch]:
    """The copies that repeat each head of its keys and of its values, if that is all their use."""
    found, repeated = [], [launch.arguments["key"], launch.arguments["value"]]
    for view in repeated:
        copy, *users = tape.users.get(view.transient) or [launch]
        if users != [launch] or copy.scopes != launch.scopes:
            return []
        if [x.transient for x in launch.reads].count(view.transient) > repeated.count(view):
            return []
        if copy.kind not in ("clone", "copy") or len(copy.reads) != 1:
            return []
        (source,), (target,) = copy.reads, copy.writes
        if len(source.sizes) != 5 or source.strides[2] or not source.operand.is_plain:
            return []
        batch, heads, repeats, *rest = source.sizes
        steps = target.strides
        merged = target.shaped((batch, heads * repeats, *rest), (steps[0], *steps[2:]))
        is_whole = (target.sizes, target.dtype) == (source.sizes, source.dtype)
        if not is_whole or steps[1] != steps[2] * repeats or _long_axes(merged) != _long_axes(view):
            return []
        if tape.is_overwritten(source, copy, launch):
            return []
        found.append(copy)
    return found if found[0].reads[0].sizes[:4] == found[1].reads[0].sizes[:4] else []


def _long_axes(view: View) -> object:
    strides = [step for step, size in zip(view.strides, view.sizes, strict=True) if size > 1]
    return view.start, view.dtype, view.sizes, strides


def paged(launch: Launch, processors: int) -> Iterator[Node]:
    unit = attention.paged(launch)
    require(unit, "it is not paged attention of one query for each sequence, with no mask")
    assert unit and isinstance(unit.node, PagedAttention)
    query, key, value, table, *lengths = unit.reads
    query, out = query.unsqueeze(2), unit.writes[0].unsqueeze(2)
    key, value = key.along(0, 2, 1, 3), value.along(0, 2, 1, 3)
    pool, _, page, _ = key.sizes
    require(
        page % form.KEYS_AT_ONCE == 0, f"its blocks are no multiple of {form.KEYS_AT_ONCE} keys"
    )
    require(all(each.dtype == torch.int32 for each in (table, *lengths)), "its table is not int32")
    require(
        all(each.strides == (1,) or each.numel == 1 for each in lengths),
        "its lengths are not dense",
    )
    counts = unit.node.key_lengths
    stage = dataclasses.replace(
        _stage(query, key, value, out, unit.node.scale),
        keys=page * table.sizes[1],
        page=page,
        pool=pool,
        table_strides=table.strides,
        lengths=None if isinstance(counts, Buffer) else counts,
    )
    return _nodes(stage, [query, key, value], out, [table, *lengths], processors)


def _stage(query: View, key: View, value: View, out: View, scale: float) -> form.Attention:
    """The views are (sequence or block, head, token, channel)."""
    sequences, heads, queries, size = query.sizes
    require(query.dtype != torch.float32, "tensor cores would round its float32")
    require(queries <= _MOST_QUERIES, f"it has more than {_MOST_QUERIES} queries in a sequence")
    require(max(size, value.sizes[3]) <= _LARGEST_HEAD, f"its heads are over {_LARGEST_HEAD} wide")
    strides = [
        tuple(step * (count > 1) for step, count in zip(each.strides[:3], each.sizes, strict=False))
        for each in (query, key, value, out)
    ]
    require(
        all(map(has_vectors, (query, key, value), strides)) and out.strides[3] == 1,
        f"its heads are not dense, at multiples of {form.ALIGNMENT} bytes",
    )
    require(not any(map(out.overlaps, (query, key, value))), "it overwrites what it reads")
    sizes = sequences, heads, queries, key.sizes[1], size, value.sizes[3], key.sizes[2]
    of_query, of_key, of_value, of_out = strides
    return form.Attention(query.dtype, *sizes, scale, of_query, of_key, of_value, of_out)


def _nodes(
    stage: form.Attention, heads: list[View], out: View, others: list[View], processors: int
) -> Iterator[Node]:
    """With too few heads for the processors, blocks take parts of the keys, which are merged."""
    size = stage.keys * (stage.key_size + stage.value_size) * stage.dtype.itemsize
    packs = stage.items // stage.sequences
    is_shared_out = packs * _MOST_SPLITS * 3 >= processors or size <= _MOST_SPLITS * _LARGEST_ITEM
    require(is_shared_out, "it has too few key heads to share out so long a context")
    is_ragged = bool(stage.page) and size > _LARGEST_ITEM
    most = _MOST_SPLITS if is_ragged else min(processors // stage.items, _MOST_SPLITS)
    splits = min(math.ceil(size / _SPLIT_BYTES), most)
    if splits <= 1:
        yield Attending(stage, heads + others, [out], [*heads, out, *others])
        return
    parts = scratch(torch.float32, (splits, *out.sizes))
    logarithms = scratch(torch.float32, (splits, *out.sizes[:3], 1))
    stage = dataclasses.replace(stage, splits=splits, is_ragged=is_ragged)
    yield Attending(
        stage, heads + others, [parts, logarithms], [*heads, parts, *others, logarithms]
    )

    def each_split(view: View) -> list[Term]:
        return [
            Term(view.narrow(0, split, 1).along(1, 2, 3, 4).broadcast_to(out.sizes))
            for split in range(splits)
        ]

    highest = functools.reduce(functools.partial(apply, Op.MAX), each_split(logarithms))
    weights = [apply(Op.EXP, each - highest) for each in each_split(logarithms)]
    total = functools.reduce(Term.__add__, weights)
    weighted = map(Term.__mul__, weights, each_split(parts))
    if is_ragged:
        are_unused = (apply(Op.EQUAL, each, form.NO_WEIGHT) for each in each_split(logarithms))
        weighted = map(
            functools.partial(apply, Op.SELECT), are_unused, itertools.repeat(0), weighted
        )
    yield by_formula(out, functools.reduce(Term.__add__, weighted) * (1 / total))
