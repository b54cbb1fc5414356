"""Plans and launches decode.cu: decoding from a paged int8 cache, on Hopper GPUs.

Triton's kernel is bound by widening the integers. On 16-bit caches it is as fast as this design.
"""

import functools
import math
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from anynpu.device import faults
from anynpu.engines.cuda import gpu, nvrtc
from anynpu.ops.attention.description import BAD_BLOCK, BAD_LENGTH, UNBOUNDED, Attention
from anynpu.ops.attention.items import Sequences
from anynpu.ops.core.rows import power_of_2

WARP_SOURCE = Path(__file__).with_name("warp.cuh")
_SOURCE = Path(__file__).with_suffix(".cu")
_ARGUMENTS = struct.Struct("=" + "Q2q" * 7 + "6Qq5if")
_NEEDED = {"out", "query", "key", "value", "key_scale", "value_scale", "block_table"}
_WARPS, _KEYS_IN_A_STEP, _LARGEST_HEAD, _VECTOR = 8, 16, 128, 16
_STAGES, _MERGED_BYTES = 3, 24
_SHARED_BYTES = _WARPS * _STAGES * _KEYS_IN_A_STEP * 2 * _LARGEST_HEAD
# Each warp sums the lengths of all sequences, in 32 bits.
_MOST_SEQUENCES, _MOST_KEYS = 1024, 2**24


class Form(NamedTuple):
    """What the kernel is compiled for. A head lies in runs, which are `APART` elements apart."""

    TYPE: str
    SCALE: str
    WARPS: int
    STAGES: int
    KEY_HEADS: int
    GROUP: int
    PAGE: int
    KEY_SIZE: int
    KEY_ROW: int
    KEY_RUN: int
    KEY_APART: int
    VALUE_SIZE: int
    VALUE_ROW: int
    VALUE_RUN: int
    VALUE_APART: int


def launch(call: Attention, sequences: Sequences, sizes: range, key_lengths: Tensor) -> bool:
    assert call.memo is not None
    if __name__ not in call.memo:
        call.memo[__name__] = _form_of(call)
    form, count = call.memo[__name__], len(call.query_lengths)
    if form is None or call.query_lengths.count(1) != count or not _sees_every_key(call):
        return False
    assert call.block_table is not None
    device, heads = call.out.device, form.KEY_HEADS * form.GROUP
    processors, packs = gpu.of(device).processors, form.KEY_HEADS * math.ceil(form.GROUP / 8)
    ranges = max(processors * form.WARPS // packs, 1)
    team = min(power_of_2(math.ceil(ranges / count / 4)), form.WARPS)
    # A `Part` for each slot and head, and then each sequence's `Slots`.
    part_floats = (ranges + count) * heads * (form.VALUE_SIZE + 4)
    scratch = key_lengths.new_empty(part_floats + 2 * count)
    axis = 1 if call.packed else 0  # of the sequences
    arguments = _ARGUMENTS.pack(
        *_by_head(call.query, axis, 2),
        *_by_head(call.out, axis, 2),
        *_by_head(call.lse, axis, 2),
        *_by_head(call.key, 0, 2),
        *_by_head(call.value, 0, 2),
        *_by_head(call.key_scale, 2, 3),
        *_by_head(call.value_scale, 2, 3),
        *(key_lengths.data_ptr(), call.block_table.data_ptr()),
        *(scratch.data_ptr() + 4 * part_floats, scratch.data_ptr()),
        *(faults.slot(BAD_BLOCK).data_ptr(), faults.slot(BAD_LENGTH).data_ptr()),
        *(call.block_table.stride(0), count, call.key_limit, call.key.size(0), ranges, team),
        call.scale,
    )
    decode, merge = _kernels(form, device)
    decode.launch_early(math.ceil(ranges * packs / form.WARPS), 32 * form.WARPS, arguments)
    merge.launch_early(math.ceil(count * heads * team / form.WARPS), 32 * form.WARPS, arguments)
    return True


def _sees_every_key(call: Attention) -> bool:
    is_open = call.before == UNBOUNDED and call.after >= (0 if call.from_end else UNBOUNDED)
    return is_open and not call.bands and call.key_limit <= _MOST_KEYS


def _by_head(tensor: Tensor | None, outer: int, inner: int) -> tuple[int, int, int]:
    if tensor is None:
        return 0, 0, 0
    sizes, strides = tensor.shape, tensor.stride()
    return (
        tensor.data_ptr(),
        strides[outer] * (sizes[outer] > 1),
        strides[inner] * (sizes[inner] > 1),
    )


def _form_of(call: Attention) -> Form | None:
    """None if the kernel cannot serve calls of this signature."""
    given = {name for name, each in call._asdict().items() if isinstance(each, Tensor)}
    if given - {"lse", "key_lengths"} != _NEEDED:
        return None
    assert (
        call.block_table is not None and call.key_scale is not None and call.value_scale is not None
    )
    query, key, value = call.query, call.key, call.value
    if not (
        key.dtype == value.dtype == torch.int8
        and query.dtype == call.out.dtype in (torch.bfloat16, torch.float16)
        and call.key_scale.dtype == call.value_scale.dtype
        and key.size(1) % _KEYS_IN_A_STEP == 0
        and call.block_table.size(0) <= _MOST_SEQUENCES
        and (call.packed or query.size(1) == 1)
        and all(map(_has_vectors, (query, key, value, call.out)))
        and gpu.of(query.device).has_wgmma
        and nvrtc.version()
    ):
        return None
    heads = key.size(2), query.size(2) // key.size(2), key.size(1)
    types = nvrtc.TYPES[query.dtype], nvrtc.TYPES[call.key_scale.dtype]
    return Form(*types, _WARPS, _STAGES, *heads, *_runs(key), *_runs(value))


def _runs(pool: Tensor) -> tuple[int, int, int, int]:
    (*_, runs, run), (_, row, _, apart, _) = pool.shape, pool.stride()
    return runs * run, row, run, apart * (runs > 1)


def _has_vectors(heads: Tensor) -> bool:
    *outer, (run, inner) = zip(heads.shape, heads.stride(), strict=True)
    steps = (run, *(stride for size, stride in outer if size > 1))
    return (
        inner == 1
        and math.prod(heads.shape[3:]) <= _LARGEST_HEAD
        and not heads.data_ptr() % _VECTOR
        and not any(each * heads.element_size() % _VECTOR for each in steps)
    )


def source_of(form: Form, primitives: Path = nvrtc.PRIMITIVES) -> str:
    return nvrtc.joined(form._asdict(), [WARP_SOURCE, _SOURCE], primitives)


@functools.cache
def _kernels(form: Form, device: torch.device) -> tuple[nvrtc.Kernel, nvrtc.Kernel]:
    code = nvrtc.stored(source_of(form))
    return (
        nvrtc.Kernel(code, "decode", "sm_90", {}, _SHARED_BYTES),
        nvrtc.Kernel(code, "merge", "sm_90", {}, _MERGED_BYTES * 32 * form.WARPS),
    )
