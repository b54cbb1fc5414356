"""Which kernel can serve a call, and what it is compiled for."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from anynpu.engines.cuda import gpu, nvrtc
from anynpu.ops.attention.description import Attention

WARP_SOURCE = Path(__file__).with_name("warp.cuh")
WARPS = 8
MOST_LISTED = 128  # lengths among a launch's arguments
MOST_SEQUENCES = 1024  # each warp sums all their lengths
MERGED_CHANNELS, MERGING_BYTES = 128, 13 * 1024

_COMMON = {"out", "lse", "query", "key", "value", "key_lengths", "block_table"}
_VECTOR, _LINE = 16, 128
_LARGEST_HEAD, _LATENT, _ROPE, _MOST_LATENT_HEADS = 128, 512, 64, 16
_GROUPED_STEP, _LATENT_STEP = 16, 32  # keys
# Of shared memory. On an H100, more copies under way are slower.
_GROUPED_BYTES = {1: 64 * 1024, 2: 128 * 1024}  # by the size of an element
_LATENT_BYTES = 160 * 1024
# With fewer, a sequence is cut into so many parts that Triton's kernel is faster, except on int8.
_FEWEST_PACKS = 8


class Form(NamedTuple):
    file: str
    workers: int  # the warps of a range
    shared_bytes: int
    constants: tuple[tuple[str, int | str], ...] = ()


def form_of(call: Attention) -> Form | None:
    """None if no kernel can serve calls of this signature."""
    given = {name: each for name, each in call._asdict().items() if isinstance(each, Tensor)}
    query, key, value = call.query, call.key, call.value
    heads = (query, call.query_rope, call.out, key, value, call.key_rope)
    if not (
        call.block_table is not None
        and call.block_table.size(0) <= MOST_SEQUENCES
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
    element = call.key.element_size()
    key_bytes = WARPS * _LINE * sum(math.ceil(each * element / _LINE) for each in sizes)
    form = Form("grouped.cu", packs, _GROUPED_BYTES[element])
    return _completed(form, call, _GROUPED_STEP, key_bytes)


def _latent(call: Attention) -> Form | None:
    assert call.query_rope is not None
    _, _, heads, size = call.query.shape
    shape = call.key.size(2), size, call.query_rope.size(3)
    if not call.value_is_key or shape != (1, _LATENT, _ROPE) or heads > _MOST_LATENT_HEADS:
        return None
    key_bytes = (_LATENT + _ROPE) * call.key.element_size()
    return _completed(Form("latent.cu", WARPS, _LATENT_BYTES), call, _LATENT_STEP, key_bytes)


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
        "WARPS": WARPS,
        "SHARED_BYTES": form.shared_bytes,
        "MERGING_BYTES": MERGING_BYTES,
        "MOST_SEQUENCES": MOST_SEQUENCES,
        "MOST_LISTED": MOST_LISTED,
        "MERGED_CHANNELS": MERGED_CHANNELS,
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
