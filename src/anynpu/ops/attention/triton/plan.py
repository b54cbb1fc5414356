"""What a kernel is compiled for, and which tiles suit it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton.language as tl

from anynpu.engines.cuda import gpu
from anynpu.ops.attention.description import Attention
from anynpu.ops.attention.triton.operands import suits_tma
from anynpu.ops.core.rows import power_of_2

_LEAST_WIDTH = 16  # of a matrix product
# Two programs of this size share a processor, and one's products hide the other's softmax.
_MOST_ROWS = 64
_OPERANDS = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class Form(NamedTuple):
    """A size is how many elements a head has, and a width is that of the tile that holds them."""

    GROUP: int
    HEAD_SIZE: int
    MAIN: int
    TAIL: int
    VALUE_SIZE: int
    VALUE_WIDTH: int
    ROPE_SIZE: int
    ROPE_WIDTH: int
    KEY_RUN: int
    VALUE_RUN: int
    ROPE_RUN: int
    PAGE: int  # 0 if not paged
    OPERAND: tl.dtype
    VALUE_IS_KEY: bool
    FROM_END: bool


class Tile(NamedTuple):
    ROWS: int
    KEYS: int
    WARPS: int
    STAGES: int
    PROGRAMS_PER_SM: int = 1  # at which splitting aims
    LEAST_STEPS: int = 2  # in one part of a split
    PARTS_AT_ONCE: int = 32
    SKIPS_MASKS: bool = False  # in the steps that every row sees whole
    TMA: bool = False  # copies keys and values
    PDL: bool = False  # starts while the kernel before it still runs


def form_of(call: Attention) -> Form:
    key, value, rope = call.key, call.value, call.key_rope
    size, value_size = call.query.size(3), call.out.size(3)
    rope_size = 0 if call.query_rope is None else call.query_rope.size(3)
    main = max(1 << size.bit_length() - 1, _LEAST_WIDTH)
    widens = key.dtype == torch.int8 and call.query.dtype != torch.float32
    return Form(
        call.query.size(2) // key.size(2),
        *(size, main, _width(size - main), value_size, _width(value_size)),
        *(rope_size, _width(rope_size)),
        *(key.size(4), value.size(4), 0 if rope is None else rope.size(4)),
        0 if call.block_table is None else key.size(1),
        tl.float16 if widens else _OPERANDS[call.query.dtype],
        call.value_is_key and main == size,
        call.from_end and not call.has_dropout,  # which has spans, whose bands are shifted
    )


def size_class(rows: int, few_rows: int) -> tuple[int, bool]:
    """All that the choice of tiles knows of the longest sequence."""
    return min(power_of_2(rows), _MOST_ROWS), rows > few_rows


def tiles_for(call: Attention, form: Form, rows: int, is_long: bool) -> list[Tile]:
    """The best tile for a `size_class`, then ones that need less shared memory."""
    device, element_size = gpu.of(call.out.device), call.key.element_size()
    is_plain = call.hidden is None and call.bias is None and call.score_scale is None
    key_width = form.MAIN + form.TAIL + form.ROPE_WIDTH
    step_width = key_width + (0 if form.VALUE_IS_KEY else form.VALUE_WIDTH)
    # The sums of a tile's values stay in registers.
    rows = max(16, min(rows, 128 * 128 // form.VALUE_WIDTH))
    # With few rows and wide 16-bit keys, one program a processor already takes all the bandwidth.
    saturates = rows == 16 and element_size == 2 and step_width >= 256
    tile = Tile(
        rows,
        KEYS=128 if rows == 16 and element_size == 1 and step_width <= 256 else 64,
        WARPS=8 if form.VALUE_WIDTH >= 512 else 4,
        STAGES=3,
        PROGRAMS_PER_SM=1 if saturates else 2,
        SKIPS_MASKS=is_plain and call.scale >= torch.finfo(torch.float32).tiny,
        PDL=device.has_pdl,
    )
    takes_tma = (
        device.has_tma
        and is_long
        and tile.SKIPS_MASKS
        and max(form.MAIN, form.VALUE_WIDTH) <= 256
        and all(map(suits_tma, (call.key, call.value)))
    )
    tiles = []
    for each in _ever_smaller(tile):
        # wgmma reads shared memory while the next copies are under way.
        buffers = each.STAGES if device.has_wgmma and each.ROWS >= 64 else max(each.STAGES - 1, 1)
        needed = (buffers * each.KEYS * step_width + each.ROWS * key_width) * element_size
        if needed <= device.shared_memory:
            tiles.append(each._replace(TMA=takes_tma and form.PAGE % each.KEYS == 0))
    return tiles


def _ever_smaller(tile: Tile) -> Iterator[Tile]:
    yield tile
    for field, least in (("KEYS", 64), ("STAGES", 2), ("KEYS", 16), ("ROWS", 16), ("STAGES", 1)):
        while (value := getattr(tile, field)) > least:
            tile = tile._replace(**{field: value - 1 if field == "STAGES" else value // 2})
            yield tile


def _width(size: int) -> int:
    return max(power_of_2(size), _LEAST_WIDTH) if size > 0 else 0
