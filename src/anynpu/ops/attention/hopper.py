"""Plans and launches hopper.cu: forward attention over many queries, on Hopper GPUs."""

import functools
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anynpu.device import faults
from anynpu.engines.cuda import constants, gpu, nvrtc
from anynpu.native import core
from anynpu.ops.attention.description import BAD_BLOCK, BAD_LENGTH, UNBOUNDED, Attention
from anynpu.ops.attention.items import Sequences

SOURCE = Path(__file__).with_suffix(".cu")
_ROWS = _KEYS = 128  # of a tile, and of a step
_PANEL, _WARP_ROWS, _FAR = 64, 16, 2**30
_THREADS, _SHARED_BYTES = 384, 227 * 1024
_ARGUMENTS = struct.Struct("=" + "192s" * 6 + "Q3q" * 3 + "7Qq7if")
_TYPES = {torch.bfloat16: '"bf16"', torch.float16: '"f16"'}
_HEADS = ("query", "query_rope", "key", "key_rope", "value", "out")
_SERVED = {*_HEADS, "lse", "maxima", "totals", "key_lengths", "block_table"}
# The keys and values of the tiles that are worked on together. They should stay in the L2 cache.
_SECTION_BYTES = 2**23
# The Triton kernel is faster with this many SMs for each tile, since it splits the keys. It also is
# if it needs this many times fewer tiles, since it can pack any number of heads.
_SMS_THAT_REPAY_A_SPLIT, _TILES_THAT_REPAY_PACKING = 4, 1.25


class Form(NamedTuple):
    """What the kernel is compiled for."""

    TYPE: str
    PACK: int  # query heads in a tile, which share a key head (GQA)
    KEY_PANELS: int
    VALUE_PANELS: int
    PAGE: int  # 0 if the keys are not paged
    BOX: int  # keys in one TMA copy
    STATISTICS: int


def launch(call: Attention, sequences: Sequences, sizes: range, key_lengths: Tensor) -> bool:
    """Serves the sequences whose number of rows is in `sizes`, unless Triton's kernel should."""
    if sizes[-1] <= _ROWS // 2 or (form := _form_of(call)) is None:
        return False
    device, pages = call.out.device, call.block_table
    known = call.key_lengths if isinstance(call.key_lengths, tuple) else None
    reach = UNBOUNDED // 2  # the kernel adds two of them
    band = (*(min(max(each, -reach), reach) for each in (call.before, call.after)), call.from_end)
    if (tables := _tables(form, sequences, sizes, known, call.query.size(2), band)) is None:
        return False
    count, processors = tables[0].size(0), gpu.of(device).processors
    if processors >= _SMS_THAT_REPAY_A_SPLIT * count:
        return False

    for table in tables:
        core.keep_for_kernels(table)
    claimed = key_lengths.new_zeros(1) if count > processors else None
    arguments = _ARGUMENTS.pack(
        *_parts(call.query, call.query_rope, (form.PACK, _ROWS // form.PACK)),
        *_parts(call.key, call.key_rope, (1, form.BOX)),
        _tensor(call.value, (1, form.BOX)),
        _tensor(call.out, (form.PACK, _WARP_ROWS // form.PACK)),
        *(*_statistic(call.lse), *_statistic(call.maxima), *_statistic(call.totals)),
        *map(_address, (*tables, key_lengths, pages, claimed)),
        *(faults.address(BAD_BLOCK), faults.address(BAD_LENGTH)),
        0 if pages is None else pages.stride(0),
        *(count, call.key_limit, call.key.size(0), sequences.group, *band, call.scale),
    )
    _kernel(form, device).launch(min(count, processors), _THREADS, arguments)
    return True


def _form_of(call: Attention) -> Form | None:
    """None if the kernel cannot serve calls of this signature."""
    memo = {} if call.memo is None else call.memo
    if __name__ not in memo:
        memo[__name__] = _new_form(call) if gpu.of(call.out.device).has_wgmma else None
    return None if call.bands else memo[__name__]


def _new_form(call: Attention) -> Form | None:
    given = {name: each for name, each in call._asdict().items() if isinstance(each, Tensor)}
    dtype, size, value_size = call.query.dtype, call.query.size(3), call.out.size(3)
    rope = 0 if call.query_rope is None else call.query_rope.size(3)
    page = 0 if call.block_table is None else call.key.size(1)
    if not (
        given.keys() <= _SERVED
        and dtype in _TYPES
        and all(_suits_tma(given[name], dtype) for name in _HEADS if name in given)
        and _PANEL <= size + rope <= 3 * _PANEL
        and (not rope or size == 2 * _PANEL)
        and value_size == call.value.size(4) <= 2 * _PANEL
        and page % 16 == 0
        and 1e-30 < call.scale < 1e30  # positive in float32
        and nvrtc.version()
    ):
        return None
    return Form(
        TYPE=_TYPES[dtype],
        PACK=math.gcd(call.query.size(2) // call.key.size(2), _WARP_ROWS),
        KEY_PANELS=math.ceil((size + rope) / _PANEL),
        VALUE_PANELS=math.ceil(value_size / _PANEL),
        PAGE=page,
        BOX=math.gcd(page, _KEYS),
        STATISTICS=int(call.lse is not None or call.maxima is not None),
    )


def _suits_tma(heads: Tensor, dtype: torch.dtype) -> bool:
    outer = [(heads.size(axis), heads.stride(axis)) for axis in range(3) if heads.size(axis) > 1]
    return (
        heads.dtype == dtype
        and math.prod(heads.shape[3:]) == heads.size(-1)  # one run
        and heads.stride(-1) == 1
        and heads.size(-1) % 8 == 0
        and heads.data_ptr() % 16 == 0
        and all(stride and stride % 8 == 0 for _, stride in outer)
        and _ends(heads.shape, _byte_strides(heads.shape, heads.stride()))[0] < 2**31
    )


@functools.cache
def _kernel(form: Form, device: torch.device) -> nvrtc.Kernel:
    return nvrtc.Kernel(SOURCE, "hopper_attention", "sm_90a", form._asdict(), _SHARED_BYTES)


def _parts(heads: Tensor, rope: Tensor | None, box: tuple[int, int]) -> tuple[bytes, bytes]:
    """For the first two panels, and for a third."""
    if rope is None and heads.size(-1) > 2 * _PANEL:
        rope = heads[..., 2 * _PANEL :]
    return _tensor(heads, box), b"" if rope is None else _tensor(rope, box)


def _tensor(heads: Tensor, box: tuple[int, int]) -> bytes:
    return _encode(heads.data_ptr(), heads.shape, heads.stride(), box)


@functools.lru_cache(1024)
def _encode(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, int]
) -> bytes:
    """A TMA map with which each copy can say where its sequence ends. `box` is heads and tokens.

    The axes are channels, heads, and three more. The first of those has `_FAR` tokens, and a copy
    of n begins n before its end. The second goes to where that copy ends in the tensor. The third
    is always at `_FAR`, and takes those tokens off again as the address wraps around. To lower
    the map's own address instead would fault: TMA touches it for what is out of bounds.
    """
    entry, token, head = strides = _byte_strides(shape, strides)
    ends, unit = _ends(shape, strides)
    encoded = nvrtc.tensor_map(
        address,
        (shape[-1], shape[2], _FAR, ends, _FAR + 1),
        (head, token, unit, 2**64 // _FAR - token),
        (_PANEL, *box, 1, 1),
    )
    return encoded + struct.pack("2i", entry // unit, token // unit)


def _byte_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Of entries, tokens and heads. Axes of size 1 get one that TMA takes."""
    entry, token, head = (2 * strides[axis] * (shape[axis] > 1) for axis in range(3))
    return entry, token or 16, head or 16


def _ends(shape: tuple[int, ...], byte_strides: tuple[int, ...]) -> tuple[int, int]:
    """The size and the stride of an axis that reaches the end of every token."""
    entry, token, _ = byte_strides
    unit = math.gcd(entry, token)
    return ((shape[0] - 1) * entry + shape[1] * token) // unit + 1, unit


def _statistic(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0, 0) if tensor is None else (tensor.data_ptr(), *tensor.stride())


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@functools.lru_cache(64)  # every layer of a step asks for the same
def _tables(
    form: Form,
    sequences: Sequences,
    sizes: range,
    key_lengths: tuple[int, ...] | None,
    heads: int,
    band: tuple[int, ...],
) -> tuple[Tensor, ...] | None:
    """Each `Item` in the order of work, and each `Sequence`. None if the heads pack badly.

    Items are in sections, whose keys fit the L2 cache. In a section, the longest go first. Key
    lengths decide nothing but that order.
    """
    queries, stored = np.array(sequences.query_lengths), np.array(sequences.own_tokens)
    keys = queries if key_lengths is None else np.array(key_lengths)
    rows, tokens, packs = stored * sequences.group, _ROWS // form.PACK, heads // form.PACK
    tiles = np.where((sizes.start <= rows) & (rows < sizes.stop), -(-stored // tokens), 0)
    fewest = np.ceil(rows[tiles > 0] / _ROWS).sum()
    if tiles.sum() * sequences.group / form.PACK >= _TILES_THAT_REPAY_PACKING * fewest:
        return None

    # A run is the tiles of one sequence and one pack of heads.
    runs = np.repeat(np.argsort(-keys, kind="stable"), packs)
    key_bytes = 2 * _PANEL * (form.KEY_PANELS + form.VALUE_PANELS) * form.PACK / sequences.group
    bytes_left = np.cumsum((keys * (tiles > 0))[runs][::-1] * key_bytes)[::-1]
    run = np.repeat(np.arange(len(runs)), tiles[runs])
    sequence = runs[run]
    token = (np.cumsum(tiles[runs])[run] - 1 - np.arange(len(run))) * tokens
    before, after, from_end = band
    diagonal = token + from_end * (keys - queries)[sequence]
    seen = np.minimum(diagonal + tokens + after, keys[sequence]) - np.maximum(diagonal - before, 0)
    order = np.lexsort((-seen // _KEYS, (-bytes_left // _SECTION_BYTES)[run]))
    items = np.stack([sequence, run % packs * form.PACK, token], 1)[order]

    zeros, is_packed = np.zeros_like(queries), sequences.padded_to is None
    packed_keys = np.array(sequences.packed_key_lengths or zeros)
    entries = zeros if is_packed else np.arange(len(queries))
    query_starts, key_starts = (np.cumsum(n) - n for n in (queries * is_packed, packed_keys))
    table = np.stack([entries, query_starts, queries, stored, key_starts], 1)
    return tuple(constants.upload(t.astype(np.int32), sequences.device) for t in (items, table))
