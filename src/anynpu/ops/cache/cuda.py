"""The cache write as a Triton kernel."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

# The kernel only moves bits, so one integer type serves every type of its size.
SAME_SIZE_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_CHANNELS = 1024  # for one program


@triton.jit
def _copy(source, source_strides, pool, pool_strides, place, SHAPE: tl.constexpr):
    """A token's channels come in heads in `source`, and in runs in `pool`."""
    token, block, row, channel = place
    CHANNELS: tl.constexpr = SHAPE[0]
    HEAD: tl.constexpr = SHAPE[1]
    RUN: tl.constexpr = SHAPE[2]
    source += token * source_strides[0]
    source += channel // HEAD * source_strides[1] + channel % HEAD * source_strides[2]
    pool += block * pool_strides[0] + row * pool_strides[1]
    pool += channel // RUN * pool_strides[2] + channel % RUN * pool_strides[3]
    tl.store(pool, tl.load(source, channel < CHANNELS), channel < CHANNELS)


@triton.jit
def write_rows(
    key,
    key_strides,
    key_pool,
    key_pool_strides,
    value,
    value_strides,
    value_pool,
    value_pool_strides,
    slots,
    slot_stride,
    capacity,
    KEY_SHAPE: tl.constexpr,
    VALUE_SHAPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token * slot_stride).to(tl.int64)
    if (slot >= 0) & (slot < capacity):
        channel = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)
        place = token, slot // BLOCK_SIZE, slot % BLOCK_SIZE, channel
        _copy(key, key_strides, key_pool, key_pool_strides, place, KEY_SHAPE)
        _copy(value, value_strides, value_pool, value_pool_strides, place, VALUE_SHAPE)


def write_cache(
    key: Tensor, value: Tensor, key_pool: Tensor, value_pool: Tensor, slots: Tensor
) -> None:
    """Takes engine tensors."""
    shapes = [
        (rows.size(1) * rows.size(2), max(rows.size(2), 1), max(pool.size(3), 1))
        for rows, pool in ((key, key_pool), (value, value_pool))
    ]
    channels, (blocks, block_size) = max(shapes)[0], key_pool.shape[:2]
    if not (channels and blocks and block_size and slots.numel()):
        return
    tile = min(triton.next_power_of_2(channels), _MOST_CHANNELS)
    strided = [
        argument
        for each in (key, key_pool, value, value_pool)
        for argument in (each.view(SAME_SIZE_INTEGERS[each.itemsize]), each.stride())
    ]
    write_rows[slots.numel(), triton.cdiv(channels, tile)](
        *strided, slots, slots.stride(0), blocks * block_size, *shapes, block_size, tile
    )
