"""What a kernel is compiled for, and which tiles suit it."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import next_power_of_2

from anynpu.ops.attention.inference.cuda.operands import can_copy_in_bulk
from anynpu.ops.attention.inference.description import Attention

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
    BULK_COPIES: bool = False  # by the tensor memory accelerator
    OVERLAPS_LAUNCHES: bool = False


class Gpu(NamedTuple):
    processors: int
    shared_memory: int
    generation: int


@functools.cache
def gpu_at(index: int) -> Gpu:
    found: Any = torch.cuda.get_device_properties(index)
    return Gpu(found.multi_processor_count, found.shared_memory_per_block_optin, found.major)


def form_of(call: Attention) -> Form:
    key, value, rope = call.key, call.value, call.key_rope
    size, value_size = call.query.size(3), call.out.size(3)
    rope_size = 0 if call.query_rope is None else call.query_rope.size(3)
    main = max(1 << size.bit_length() - 1, _LEAST_WIDTH)
    widens = key.dtype == torch.int8 and call.query.dtype != torch.float32
    is_key = (value.data_ptr(), value.shape, value.stride()) == (
        key.data_ptr(),
        key.shape,
        key.stride(),
    )
    return Form(
        call.query.size(2) // key.size(2),
        *(size, main, _width(size - main), value_size, _width(value_size)),
        *(rope_size, _width(rope_size)),
        *(key.size(4), value.size(4), 0 if rope is None else rope.size(4)),
        0 if call.block_table is None else key.size(1),
        tl.float16 if widens else _OPERANDS[call.query.dtype],
        is_key and main == size,
        call.from_end,
    )


def few_rows(form: Form) -> int:
    """The most rows with which a sequence is still bound by memory, like one that decodes."""
    return max(form.GROUP, _MOST_ROWS)


def tiles_for(call: Attention, form: Form, rows: int) -> list[Tile]:
    """The best tile for sequences of up to `rows` rows, then ones that need less shared memory."""
    is_plain = call.hidden is None and call.bias is None and call.score_scale is None
    return _tiles(
        form,
        min(next_power_of_2(rows), _MOST_ROWS),
        call.key.element_size(),
        is_plain and call.scale >= torch.finfo(torch.float32).tiny,
        rows > few_rows(form) and can_copy_in_bulk(call.key) and can_copy_in_bulk(call.value),
        gpu_at(call.out.get_device()),
    )


@functools.cache
def _tiles(
    form: Form,
    rows: int,
    element_size: int,
    may_skip_masks: bool,
    may_copy_in_bulk: bool,
    gpu: Gpu,
) -> list[Tile]:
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
        SKIPS_MASKS=may_skip_masks,
    )
    is_hopper = gpu.generation >= 9
    tiles = []
    for each in _ever_smaller(tile._replace(OVERLAPS_LAUNCHES=is_hopper)):
        # Hopper's products of 64 rows read shared memory while the next copies are under way.
        buffers = each.STAGES if is_hopper and each.ROWS >= 64 else max(each.STAGES - 1, 1)
        needed = (buffers * each.KEYS * step_width + each.ROWS * key_width) * element_size
        in_bulk = each.SKIPS_MASKS and may_copy_in_bulk and is_hopper and form.PAGE % each.KEYS == 0
        if needed <= gpu.shared_memory or each.STAGES == 1:
            tiles.append(
                each._replace(BULK_COPIES=in_bulk and max(form.MAIN, form.VALUE_WIDTH) <= 256)
            )
    return tiles


def _ever_smaller(tile: Tile) -> Iterator[Tile]:
    yield tile
    for field, least in (("KEYS", 64), ("STAGES", 2), ("KEYS", 16), ("ROWS", 16), ("STAGES", 1)):
        while (value := getattr(tile, field)) > least:
            tile = tile._replace(**{field: value - 1 if field == "STAGES" else value // 2})
            yield tile


def _width(size: int) -> int:
    return max(next_power_of_2(size), _LEAST_WIDTH) if size > 0 else 0
