"""See api.py."""

# mypy: allow-untyped-defs

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from anynpu.device import faults
from anynpu.engines.cuda.faults import report
from anynpu.ops.core.rows import WIDEST_ROW, Tile, power_of_2, read_pairs, whole_rows

_PAIRS_OF_A_PROGRAM = 1024


@triton.jit
def _heads(tensor, strides, i, j, k):
    return tensor + (i * strides[0] + j * strides[1] + k * strides[2])


@triton.jit
def rotated(
    x, cos, sin, exists, HALF: tl.constexpr, ADJACENT_IN: tl.constexpr, ADJACENT_OUT: tl.constexpr,
    TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The first and second elements of the pairs, from pointers to the starts of heads."""
    a, b = read_pairs(x, exists, 0, HALF, ADJACENT_IN, ROWS, COLUMNS)
    cos_a, cos_b = read_pairs(cos, exists, 0, HALF, ADJACENT_OUT, ROWS, COLUMNS)
    sin_a, sin_b = read_pairs(sin, exists, 0, HALF, ADJACENT_OUT, ROWS, COLUMNS)
    if TRANSPOSED:
        sin_a, sin_b = -sin_b, -sin_a
    return a * cos_a - b * sin_a, b * cos_b + a * sin_b


@triton.jit
def write_halves(out, a, b, exists, HALF: tl.constexpr):
    column = tl.arange(0, a.shape[1])[None, :]
    tl.store(out + column, a, exists & (column < HALF))
    tl.store(out + HALF + column, b, exists & (column < HALF))


@triton.jit
def _rotate(
    x, x_strides, cos, cos_strides, sin, sin_strides, out, out_strides, heads, middle, inner,
    HALF: tl.constexpr, ADJACENT_IN: tl.constexpr, ADJACENT_OUT: tl.constexpr,
    TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    exists, outer = head < heads, head // inner
    i, j = (outer // middle).to(tl.int64), (outer % middle).to(tl.int64)
    k = (head % inner).to(tl.int64)
    x, out = _heads(x, x_strides, i, j, k), _heads(out, out_strides, i, j, k)
    cos, sin = _heads(cos, cos_strides, i, j, k), _heads(sin, sin_strides, i, j, k)

    a, b = rotated(x, cos, sin, exists, HALF, ADJACENT_IN, ADJACENT_OUT, TRANSPOSED, ROWS, COLUMNS)
    if ADJACENT_OUT:
        column = tl.arange(0, 2 * COLUMNS)[None, :]
        both = tl.join(a, b).reshape(ROWS, 2 * COLUMNS)
        tl.store(out + column, both, exists & (column < 2 * HALF))
    else:
        write_halves(out, a, b, exists, HALF)


def _leading_strides(tensor: Tensor) -> list[int]:
    """Of three axes. The tensor is shared along those that it lacks, or has one of."""
    own = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return [0] * (4 - tensor.dim()) + [0 if size == 1 else stride for size, stride in own]


def rotate_pairs(
    x: Tensor, cos: Tensor, sin: Tensor, adjacent_in: bool, adjacent_out: bool, transposed: bool
) -> Tensor:
    sizes, half = (1, *x.shape)[-4:-1], x.size(-1) // 2
    heads, columns = x.numel() // (2 * half), power_of_2(half)
    if heads >= 2**31 - _PAIRS_OF_A_PROGRAM or columns > _PAIRS_OF_A_PROGRAM:
        return NotImplemented
    out = x.new_empty(x.shape)
    tensors = [each if each.stride(-1) == 1 else each.contiguous() for each in (x, cos, sin, out)]
    strides = list(map(_leading_strides, tensors))
    # A program gets heads that share their tables, and so finds those in its cache.
    i, j, k = (0, 2, 1) if strides[1][2] and not strides[1][1] else (0, 1, 2)
    strided = []
    for tensor, steps in zip(tensors, strides, strict=True):
        strided += [tensor, (steps[i], steps[j], steps[k])]
    rows = _PAIRS_OF_A_PROGRAM // columns
    _rotate[(-(-heads // rows),)](
        *(*strided, heads, sizes[j], sizes[k], half),
        *(adjacent_in, adjacent_out, transposed, rows, columns),
    )
    return out


@triton.jit
def _angles_at(
    cache, cache_strides, positions, position_stride, out, tokens, limit, width, fault,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, column, exists = whole_rows(tokens, width, ROWS, COLUMNS)
    position = tl.load(positions + token * position_stride, token < tokens, 0).to(tl.int64)
    safe = tl.minimum(tl.maximum(position, 0), limit - 1)
    report(fault, safe != position, position, limit)
    angles = tl.load(cache + safe * cache_strides[0] + column * cache_strides[1], exists)
    tl.store(out + token * width + column, angles, exists)


def angles_at(cache: Tensor, positions: Tensor, message: str) -> Any:
    (limit, width), tokens = cache.shape, positions.size(0)
    if not tokens or width > WIDEST_ROW:
        return NotImplemented
    out, tile = cache.new_empty(tokens, width), Tile.of_whole_rows(width)
    _angles_at[tile.grid(tokens, width)](
        *(cache, cache.stride(), positions, positions.stride(0), out),
        *(tokens, limit, width, faults.slot(message), *tile),
    )
    return out
