"""Plans and launches the CUDA kernels for decoding from a paged cache, on Hopper GPUs.

ranges.cuh   how they share out the keys, and copy them
grouped.cu, warp.cuh   heads of up to 128, of 16 bits or int8
latent.cu   MLA
merge.cu   finishes the sequences that were cut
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
from anynpu.ops.attention.description import BAD_BLOCK, BAD_LENGTH, Attention, sees_every_key
from anynpu.ops.attention.items import Sequences
from anynpu.ops.core.rows import power_of_2

WARP_SOURCE = Path(__file__).with_name("warp.cuh")
_ARGUMENTS = struct.Struct("=" + "Q2q" * 9 + "5Qq5if")
_COMMON = {"out", "lse", "query", "key", "value", "key_lengths", "block_table"}
_WARPS, _VECTOR, _LINE, _MERGED_CHANNELS = 8, 16, 128, 128
_LARGEST_HEAD, _LATENT, _ROPE, _MOST_LATENT_HEADS = 128, 512, 64, 16
_GROUPED_BYTES, _LATENT_BYTES, _MERGING_BYTES = 128 * 1024, 192 * 1024, 13 * 1024  # shared memory
# With fewer, a sequence is cut into so many parts that Triton's kernel is faster, except on int8.
_FEWEST_PACKS = 8
# Each warp sums the lengths of all sequences, in 32 bits.
_MOST_SEQUENCES, _MOST_KEYS = 1024, 2**24


class Form(NamedTuple):
    """What a kernel is compiled for."""

    file: str
    workers: int  # the warps of a range
    shared_bytes: int
    constants: tuple[tuple[str, int | str], ...] = ()


def launch(call: Attention, sequences: Sequences, sizes: range, key_lengths: Tensor) -> bool:
    assert call.memo is not None
    kind = (__name__, call.value.data_ptr() == call.key.data_ptr())
    if kind not in call.memo:
        call.memo[kind] = _form_of(call)
    form, count = call.memo[kind], len(call.query_lengths)
    if form is None or call.query_lengths.count(1) != count or call.key_limit > _MOST_KEYS:
        return False
    if call.bands or not sees_every_key(call.before, call.after, call.from_end):
        return False
    assert call.block_table is not None
    device, (_, _, heads, size) = call.out.device, call.out.shape
    ranges = max(gpu.of(device).processors * _WARPS // form.workers, 1)
    team = min(power_of_2(math.ceil(ranges / count / 4)), _WARPS)
    parts = key_lengths.new_empty((ranges + count) * heads * (size + 4))  # see `Part`
    axis = 1 if call.packed else 0  # of the sequences
    arguments = _ARGUMENTS.pack(
        *_by_head(call.query, axis, 2),
        *_by_head(call.query_rope, axis, 2),
        *_by_head(call.out, axis, 2),
        *_by_head(call.lse, axis, 2),
        *_by_head(call.key, 0, 2),
        *_by_head(call.value, 0, 2),
        *_by_head(call.key_rope, 0, 2),
        *_by_head(call.key_scale, 2, 3),
        *_by_head(call.value_scale, 2, 3),
        *(key_lengths.data_ptr(), call.block_table.data_ptr(), parts.data_ptr()),
        *(faults.slot(BAD_BLOCK).data_ptr(), faults.slot(BAD_LENGTH).data_ptr()),
        *(call.block_table.stride(0), count, call.key_limit, call.key.size(0), ranges, team),
        call.scale,
    )
    decode, merge = _kernels(form, device)
    decode.launch_early(math.ceil(ranges * form.workers / _WARPS), 32 * _WARPS, arguments)
    merged = min(count, ranges) * heads * math.ceil(size / _MERGED_CHANNELS)
    merge.launch_early(math.ceil(merged * team / _WARPS), 32 * _WARPS, arguments)
    return True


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
    """None if no kernel can serve calls of this signature."""
    given = {name: each for name, each in call._asdict().items() if isinstance(each, Tensor)}
    query, key, value = call.query, call.key, call.value
    heads = (query, call.query_rope, call.out, key, value, call.key_rope)
    if not (
        call.block_table is not None
        and call.block_table.size(0) <= _MOST_SEQUENCES
        and query.dtype == call.out.dtype in (torch.bfloat16, torch.float16)
        and key.dtype == value.dtype
        and (call.packed or query.size(1) == 1)
        and all(_has_vectors(each) for each in heads if each is not None)
        and gpu.of(query.device).has_wgmma
        and nvrtc.version()
    ):
        return None
    others = {name: given[name].dtype for name in given.keys() - _COMMON}
    if key.dtype == torch.int8:
        scales = dict.fromkeys(("key_scale", "value_scale"), others.get("key_scale"))
        return _grouped(call) if others == scales else None
    if others == dict.fromkeys(("query_rope", "key_rope"), query.dtype):
        return _latent(call)
    return None if others else _grouped(call)


def _grouped(call: Attention) -> Form | None:
    key_heads, sizes = call.key.size(2), (call.query.size(3), call.out.size(3))
    packs = key_heads * math.ceil(call.query.size(2) // key_heads / 8)
    if max(sizes) > _LARGEST_HEAD or (packs < _FEWEST_PACKS and call.key.dtype != torch.int8):
        return None
    lines = sum(math.ceil(each * call.key.element_size() / _LINE) for each in sizes)
    return _completed(Form("grouped.cu", packs, _GROUPED_BYTES), call, 16, _WARPS * lines * _LINE)


def _latent(call: Attention) -> Form | None:
    assert call.query_rope is not None
    key, value = ((each.data_ptr(), each.shape, each.stride()) for each in (call.key, call.value))
    _, _, heads, size = call.query.shape
    shape = call.key.size(2), size, call.query_rope.size(3)
    if key != value or shape != (1, _LATENT, _ROPE) or heads > _MOST_LATENT_HEADS:
        return None
    key_bytes = (_LATENT + _ROPE) * call.key.element_size()
    return _completed(Form("latent.cu", _WARPS, _LATENT_BYTES), call, 32, key_bytes)


def _completed(form: Form, call: Attention, step: int, key_bytes: int) -> Form | None:
    """A block keeps `key_bytes` for each key of a step."""
    query, key, scale = call.query, call.key, call.key_scale
    _, page, key_heads, _, _ = key.shape
    if page % step:
        return None
    constants: dict[str, int | str] = {
        "TYPE": nvrtc.TYPES[query.dtype],
        "STORED": nvrtc.TYPES[key.dtype],
        "OPERAND": nvrtc.TYPES[query.dtype if scale is None else torch.float16],
        "SCALE": nvrtc.TYPES[query.dtype if scale is None else scale.dtype],
        "WARPS": _WARPS,
        "SHARED_BYTES": form.shared_bytes,
        "MERGING_BYTES": _MERGING_BYTES,
        "MOST_SEQUENCES": _MOST_SEQUENCES,
        "STEP": step,
        "STAGES": form.shared_bytes // (step * key_bytes),
        "KEY_HEADS": key_heads,
        "GROUP": query.size(2) // key_heads,
        "PAGE": page,
    }
    for name, pool in (("KEY", key), ("VALUE", call.value), ("ROPE", call.key_rope)):
        if pool is not None:
            (*_, runs, run), (_, row, _, apart, _) = pool.shape, pool.stride()
            # A head lies in runs, which are `APART` elements apart.
            layout = {"SIZE": runs * run, "ROW": row, "RUN": run, "APART": apart * (runs > 1)}
            constants |= {f"{name}_{what}": each for what, each in layout.items()}
    return form._replace(constants=tuple(constants.items()))


def _has_vectors(heads: Tensor) -> bool:
    *outer, (run, inner) = zip(heads.shape, heads.stride(), strict=True)
    steps = (run, *(stride for size, stride in outer if size > 1))
    return (
        inner == 1
        and not heads.data_ptr() % _VECTOR
        and not any(each * heads.element_size() % _VECTOR for each in steps)
    )


def source_of(form: Form, primitives: Path = nvrtc.PRIMITIVES) -> str:
    others = map(WARP_SOURCE.with_name, ("ranges.cuh", form.file, "merge.cu"))
    return nvrtc.joined(dict(form.constants), [WARP_SOURCE, *others], primitives)


@functools.cache
def _kernels(form: Form, device: torch.device) -> tuple[nvrtc.Kernel, nvrtc.Kernel]:
    code = nvrtc.stored(source_of(form))
    return (
        nvrtc.Kernel(code, "decode", "sm_90", {}, form.shared_bytes),
        nvrtc.Kernel(code, "merge", "sm_90", {}, _MERGING_BYTES),
    )
