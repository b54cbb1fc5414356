"""The scales and offsets of integer queries, keys, values and results."""

from typing import Any

import torch
from torch import Tensor

from anynpu.ops.attention import layouts
from anynpu.ops.attention.inference.arguments import V2, Arguments
from anynpu.ops.attention.inference.masks import Extent
from anynpu.ops.attention.inference.shapes import Shapes

# The antiquant modes, by what has a scale of its own.
_CHANNEL, _TOKEN, _HEAD, _TOKEN_AND_HEAD, _SLOT, _SLOT_AND_HEAD = range(6)
_V1_QUERY_SCALES = ("dequant_scale1", "quant_scale1", "dequant_scale2")
_OFFSETS = ("antiquant_offset", "key_antiquant_offset", "value_antiquant_offset")
_PER_TOKEN_AND_HEAD_QUERY = 3


def input_scales(given: Arguments, shapes: Shapes, extent: Extent, key: Tensor) -> dict[str, Any]:
    """Fields of the description. `key` is already in its form."""
    if given.query.dtype == torch.int8:
        if given.key.dtype != torch.int8:
            given.fail(f"key must be int8 when query is, but is {given.key.dtype}")
        _refuse_with_int8_query(given, *_OFFSETS)
        return _v2_query(given, shapes) if given.dialect is V2 else _v1_query(given)
    for name in (*_V1_QUERY_SCALES, "dequant_scale_query"):
        if getattr(given, name) is not None:
            given.fail(f"{name} is only for an int8 query, but query is {given.query.dtype}")

    is_separate = given.has_pair("key_antiquant_scale", "value_antiquant_scale")
    if given.has_pair("key_antiquant_offset", "value_antiquant_offset") and not is_separate:
        given.fail("key_antiquant_offset needs a key_antiquant_scale, but that is None")
    is_combined = not is_separate and given.antiquant_scale is not None
    if given.antiquant_offset is not None and not (is_separate or is_combined):
        given.fail("antiquant_offset needs an antiquant_scale, but that is None")
    if given.key.is_floating_point():
        if is_separate or is_combined:
            name = "key_antiquant_scale" if is_separate else "antiquant_scale"
            given.fail(f"{name} is only for integer keys, but key is {given.key.dtype}")
        return {}
    if not (is_separate or is_combined):
        given.fail(_without_scales(given))
    return _cache_scales(given, shapes, extent, key, is_separate)


def output_scales(given: Arguments, shapes: Shapes) -> dict[str, Any]:
    scale, offset = given.quant_scale2, given.quant_offset2
    if scale is None:
        if offset is not None:
            given.fail("quant_offset2 needs a quant_scale2, but that is None")
        return {}
    if offset is not None and (offset.shape, offset.dtype) != (scale.shape, scale.dtype):
        given.fail(
            f"quant_offset2 must have the shape and type of quant_scale2, {_described(scale)}, but "
            f"is {_described(offset)}"
        )
    channels = shapes.heads * shapes.value_size
    if scale.numel() not in (1, channels) or not scale.is_floating_point():
        given.fail(
            f"quant_scale2 must be 1 or {channels} floating-point numbers, but is "
            f"{_described(scale)}"
        )
    shape = (1, 1) if scale.numel() == 1 else (shapes.heads, shapes.value_size)
    offset = None if offset is None else offset.reshape(shape)
    return {"out_scale": scale.reshape(shape), "out_offset": offset}


def _without_scales(given: Arguments) -> str:
    types = f"key is {given.key.dtype} and query is {given.query.dtype}"
    if given.dialect.takes("key_antiquant_scale"):
        return (
            f"{types}, which needs key_antiquant_scale and value_antiquant_scale, but they are None"
        )
    if given.dialect.takes("antiquant_scale"):
        return f"{types}, which needs antiquant_scale, but that is None"
    return f"key must be of query's type, but {types}"


def _v1_query(given: Arguments) -> dict[str, Any]:
    _refuse_with_int8_query(
        given, "antiquant_scale", "key_antiquant_scale", "value_antiquant_scale"
    )
    scores, weights, values = (_one_number(given, name) for name in _V1_QUERY_SCALES)
    return {"score_scale": scores, "weight_scale": weights, "value_scale": values.view(1, 1, 1, 1)}


def _v2_query(given: Arguments, shapes: Shapes) -> dict[str, Any]:
    scores = _one_number(given, "key_antiquant_scale")
    values = _one_number(given, "value_antiquant_scale").view(1, 1, 1, 1)
    if given.query_quant_mode != _PER_TOKEN_AND_HEAD_QUERY:
        given.fail(
            f"query_quant_mode must be {_PER_TOKEN_AND_HEAD_QUERY} with an int8 query, but is "
            f"{given.query_quant_mode}"
        )
    rows = given.dequant_scale_query
    shape = (*given.query.shape[:-1], *([shapes.heads] if "H" in shapes.layout else []))
    if rows is None or rows.shape != shape or rows.dtype != torch.float32:
        given.fail(
            f"dequant_scale_query must be float32 of shape {shape} with an int8 query, but is "
            f"{_described(rows)}"
        )
    rows = layouts.to_bsnd(rows.unsqueeze(-1), shapes.layout.replace("H", "ND"), shapes.heads)
    return {"query_scale": rows.squeeze(-1), "score_scale": scores, "value_scale": values}


def _refuse_with_int8_query(given: Arguments, *names: str) -> None:
    for name in names:
        if getattr(given, name) is not None:
            given.fail(f"{name} is only for a floating-point query, but query is int8")


def _one_number(given: Arguments, name: str) -> Tensor:
    tensor: Tensor | None = getattr(given, name)
    if tensor is not None and tensor.numel() == 1:
        if tensor.is_floating_point():
            return tensor.view(1)
        if tensor.dtype in (torch.uint64, torch.int64):  # its low half is a float32
            return tensor.view(1).view(torch.float32)[:1]
    given.fail(
        f"{name} must be one floating-point or uint64 number with an int8 query, but is "
        f"{_described(tensor)}"
    )


def _cache_scales(
    given: Arguments, shapes: Shapes, extent: Extent, key: Tensor, is_separate: bool
) -> dict[str, Any]:
    if is_separate:
        modes = given.key_antiquant_mode, given.value_antiquant_mode
        if modes[0] not in range(6) or (modes[0] != modes[1] and modes != (_CHANNEL, _TOKEN)):
            given.fail(
                "key_antiquant_mode and value_antiquant_mode must be one mode from 0 to 5, or 0 "
                f"and 1, but are {modes[0]} and {modes[1]}"
            )
        if modes[0] >= _SLOT and (given.block_table is None or given.key_shared_prefix is not None):
            given.fail(f"key_antiquant_mode {modes[0]} needs a block_table, and no shared prefix")
    else:
        modes = given.antiquant_mode, given.antiquant_mode
        if modes[0] not in (_CHANNEL, _TOKEN):
            given.fail(f"antiquant_mode must be 0 or 1, but is {modes[0]}")

    fields: dict[str, Any] = {"scales_by_slot": modes[0] >= _SLOT}
    for half, (role, size) in enumerate([("key", shapes.head_size), ("value", shapes.value_size)]):
        for kind in ("scale", "offset"):
            name = f"{role}_antiquant_{kind}" if is_separate else f"antiquant_{kind}"
            if (whole := getattr(given, name)) is None:
                continue
            if not is_separate and whole.shape[:1] != (2,):
                given.fail(f"{name} must have a first axis of 2, but is {_described(whole)}")
            tensor = whole if is_separate else whole[half]
            view, rule = _by_mode(tensor, modes[half], shapes.key_heads, size, extent, key)
            if view is None or not view.is_floating_point():
                given.fail(
                    f"in mode {modes[half]}, {name} must hold floating-point numbers of shape "
                    f"{rule} for {role}, but is {_described(whole)}"
                )
            fields[f"{role}_{kind}"] = view
    return fields


def _by_mode(
    tensor: Tensor, mode: int, heads: int, size: int, extent: Extent, pool: Tensor
) -> tuple[Tensor | None, str]:
    """The description's view of a scale or an offset, if it has the right shape, and that shape."""
    if mode == _CHANNEL:
        rule = f"(1,), ({heads * size},) or ({heads}, {size})"
        if tensor.numel() == 1:
            return tensor.view(1, 1, 1, 1), rule
        fits = [axis for axis in tensor.shape if axis != 1] in ([heads * size], [heads, size])
        return tensor.reshape(1, 1, heads, size) if fits else None, rule
    if mode == _HEAD:
        return tensor.view(1, 1, heads, 1) if tensor.shape == (heads,) else None, f"({heads},)"

    by_slot, has_heads = mode >= _SLOT, mode in (_TOKEN_AND_HEAD, _SLOT_AND_HEAD)
    first, last = pool.shape[:2] if by_slot else (extent.batch, extent.keys)
    leading = (first, heads) if has_heads else (first,)
    if mode == _TOKEN and tensor.dim() == 3:
        tensor = tensor.squeeze(0)
    rule = f"({', '.join(map(str, leading))}, {'' if by_slot else 'at least '}{last})"
    if (
        tensor.shape[:-1] != leading
        or tensor.size(-1) < last
        or (by_slot and tensor.size(-1) > last)
    ):
        return None, rule
    return (tensor.transpose(1, 2) if has_heads else tensor.unsqueeze(2)).unsqueeze(3), rule


def _described(tensor: Tensor | None) -> str:
    return "None" if tensor is None else f"{tensor.dtype} of shape {tuple(tensor.shape)}"
