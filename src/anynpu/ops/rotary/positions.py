"""RoPE and MRoPE by position, from a cache whose rows are a cosine half and a sine half."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anynpu.device import faults
from anynpu.ops.core import INDICES, AlsoWritten, Checks, Source, Written, kernel, operator
from anynpu.ops.core.samples import Sample, call, floats, ints
from anynpu.ops.rotary.api import rotate_pairs


def _samples(n: int) -> dict[str, Sample]:
    axes = ints(0, 9, 3, 5), floats(5, 32), floats(5, 16), floats(9, 16), 16
    paired = {"rotary_mode": "interleaved", "cache_mode": "interleave"}
    return {
        "part of a head": call(ints(0, 9, n), floats(n, 48), floats(n, 16), floats(9, 12), 16),
        "sections": call(*axes, mrope_section=[2, 3, 3]),
        "interleaved": call(*axes, mrope_section=[4, 2, 2], **paired),
    }


@operator(_samples)
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Sequence[int] | None = None,
    rotary_mode: str | None = "half",
    cache_mode: str | None = "default",
) -> tuple[Tensor, Tensor]:
    """Rotates each head of `query` and `key`, (tokens, heads * head_size), by its token's position.

    The cache's width says how much of a head turns. Pairs lie in that part's halves, or side by
    side if "interleaved". With `mrope_section`, `positions` has a row for each section, which
    serves that many frequencies: consecutive ones, or every third if `cache_mode` is "interleave".
    """
    check = Checks("npu_mrope")
    _check(check, positions, query, key, cos_sin_cache, head_size)
    check.one_of("rotary_mode", rotary_mode, "half", "interleaved", None)
    check.ranked("query", query, 2)
    check.ranked("key", key, 2)
    sections = list(mrope_section) if mrope_section and any(mrope_section) else []
    modes = ("default", "interleave") if len(sections) == 3 else ("default",)
    check.one_of("cache_mode", cache_mode or "default", *modes)
    tokens, half = query.size(0), cos_sin_cache.size(1) // 2
    check.shaped("positions", positions, (len(sections), tokens) if sections else (tokens,))
    if sections and (sum(sections) != half or min(sections) < 0):
        check.fail(f"mrope_section must share out {half} frequencies, but is {sections}")

    angles = _look_up("npu_mrope", cos_sin_cache, positions)
    if cache_mode == "interleave":
        axes, angles = angles, angles[0].clone()
        for axis in (1, 2):
            own = slice(axis, 3 * sections[1], 3)
            angles[..., own] = axes[axis, ..., own]
    elif sections:
        parts = angles.split_with_sizes(sections, -1)
        angles = torch.cat([part[axis] for axis, part in enumerate(parts)], -1)
    return _rotate(query, key, angles, head_size, rotary_mode == "interleaved")


def _in_place_samples(n: int) -> dict[str, Sample]:
    return {
        "halves": call(ints(0, 9, n), floats(n, 32), floats(n, 16), 16, floats(9, 16), True),
        "pairs": call(ints(0, 9, 5), floats(5, 2, 8), floats(5, 1, 8), 8, floats(9, 8), False),
    }


@operator(_in_place_samples)
def _npu_rotary_embedding(
    positions: Tensor,
    query: Written,
    key: AlsoWritten,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
) -> None:
    """`npu_mrope` with no sections, in place. NeoX's style is its "half"."""
    check = Checks(name := "_npu_rotary_embedding")
    _check(check, positions, query, key, cos_sin_cache, head_size)
    check.shaped("the flattened positions", positions.flatten(), query.shape[:1])
    check.writable("query", query)
    check.writable("key", key)
    angles = _look_up(name, cos_sin_cache, positions.flatten())
    new_query, new_key = _rotate(query, key, angles, head_size, not is_neox_style)
    query.copy_(new_query)
    key.copy_(new_key)


def _check(
    check: Checks, positions: Tensor, query: Tensor, key: Tensor, cache: Tensor, head_size: int
) -> None:
    check.on_one_npu(positions=positions, query=query, key=key, cos_sin_cache=cache)
    check.typed("positions", positions, *INDICES)
    check.same_float_dtype(query=query, key=key, cos_sin_cache=cache)
    check.ranked("cos_sin_cache", cache, 2)
    if cache.size(1) % 2 or not 0 < cache.size(1) <= head_size or not cache.size(0):
        check.fail(
            f"cos_sin_cache must have rows of an even size, up to head_size {head_size}, but has "
            f"shape {tuple(cache.shape)}"
        )
    for name, each in (("query", query), ("key", key)):
        check.ranked(name, each, 2, 3)
        if each.size(0) != query.size(0) or each.size(-1) % head_size:
            check.fail(
                f"{name} must have heads of {head_size} for {query.size(0)} tokens, but has shape "
                f"{tuple(each.shape)}"
            )


def _look_up(caller: str, cache: Tensor, positions: Tensor) -> Tensor:
    """Returns (*positions.shape, cosine or sine, frequency)."""
    message = caller + ": position {value} is out of range for a cache of {limit}"
    angles = angles_at(cache, positions.flatten(), message)
    return angles.view(*positions.shape, 2, cache.size(1) // 2)


def empty_angles(cache: Tensor, positions: Tensor, _: str) -> Tensor:
    return cache.new_empty(positions.size(0), cache.size(1))


@kernel(empty_angles, cpu=Source.DEFINITION)
def angles_at(cache: Tensor, positions: Tensor, message: str) -> Tensor:
    """The cache's rows. A position that it lacks is a fault."""
    safe = positions.clamp(0, cache.size(0) - 1)
    faults.check(safe != positions, positions, cache.size(0), message)
    return cache.index_select(0, safe)


def _rotate(
    query: Tensor, key: Tensor, angles: Tensor, head_size: int, adjacent: bool
) -> tuple[Tensor, Tensor]:
    tables = torch.stack([angles, angles], 3 if adjacent else 2).flatten(2)
    cos, sin, width = tables[:, :1], tables[:, 1:], tables.size(2)

    def turn(x: Tensor) -> Tensor:
        heads = x.unflatten(-1, (x.size(-1) // head_size, head_size)).flatten(1, -2)
        turned = rotate_pairs(heads[..., :width], cos, sin, adjacent, adjacent, False)
        if width < head_size:
            turned = torch.cat([turned, heads[..., width:]], 2).contiguous()
        return turned.view(x.shape)

    return turn(query), turn(key)
