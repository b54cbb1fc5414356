"""Launches the CUDA kernels for decoding from a paged cache, on Hopper GPUs.

forms.py   which of them serves a call
ranges.cuh   how they share out the keys, and copy them
grouped.cu, warp.cuh   heads of up to 128, of 16 bits or int8
latent.cu   MLA
merge.cu   finishes the sequences that were cut
"""

import ctypes
import functools
import math
import operator
import struct

import torch
from torch import Tensor

from anynpu.device import faults
from anynpu.engines.cuda import gpu, nvrtc
from anynpu.ops.attention import items
from anynpu.ops.attention.decode import forms
from anynpu.ops.attention.decode.forms import MOST_LISTED, WARPS, Form
from anynpu.ops.attention.description import BAD_BLOCK, BAD_LENGTH, Attention, sees_every_key
from anynpu.ops.core.rows import power_of_2

_MOST_KEYS = 2**24  # the steps of all sequences are counted in 32 bits


def launch(call: Attention) -> bool:
    """Returns whether it has served the call."""
    assert call.memo is not None
    count = len(call.query_lengths)
    if call.query_lengths.count(1) != count or call.key_limit > _MOST_KEYS:
        return False
    if call.bands or not sees_every_key(call.before, call.after, call.from_end):
        return False
    kind = (__name__, count, call.value.data_ptr() == call.key.data_ptr())
    if kind not in call.memo:
        form = forms.form_of(call)
        call.memo[kind] = form and _Launcher(call, form, count)
    if launcher := call.memo[kind]:
        launcher.run(call)
    return launcher is not None


class _Launcher:
    """Of the calls with one signature. It packs the `Arguments` of ranges.cuh."""

    def __init__(self, call: Attention, form: Form, count: int) -> None:
        device, (_, _, heads, size) = call.out.device, call.out.shape
        ranges = max(gpu.of(device).processors * WARPS // form.workers, 1)
        team = min(power_of_2(math.ceil(ranges / count / 4)), WARPS)
        merged = min(count, ranges) * heads * math.ceil(size / forms.MERGED_CHANNELS)
        self._grids = math.ceil(ranges * form.workers / WARPS), math.ceil(merged * team / WARPS)
        self._kernels = _kernels(form, device)
        self._part_words = 2 * ranges * heads * (size + 4)  # see `Part`
        self._sizes = count, call.key.size(0), ranges, team
        self._scale = ctypes.c_float(call.scale).value  # `struct` would refuse one that overflows

        by_sequence = dict.fromkeys(("query", "query_rope", "out", "lse"), (int(call.packed), 2))
        by_block = dict.fromkeys(("key", "value", "key_rope"), (0, 2))
        axes = by_sequence | by_block | dict.fromkeys(("key_scale", "value_scale"), (2, 3))
        self._tensors = operator.attrgetter(*axes)
        self._by_head = [x for name in axes for x in _by_head(getattr(call, name), axes[name])]
        self._is_listed = count <= MOST_LISTED
        listed = count * self._is_listed
        self._struct = struct.Struct(
            f"={'Q2q' * len(axes)}5Qq5if{listed}i{4 * (MOST_LISTED - listed)}x"
        )
        self._none_listed = (0,) * listed

    def run(self, call: Attention) -> None:
        table, lengths, listed = call.block_table, None, call.key_lengths
        assert table is not None
        if isinstance(listed, Tensor) or not self._is_listed:
            lengths, listed = items.key_lengths_of(call), self._none_listed
        by_head = self._by_head.copy()
        by_head[::3] = [0 if each is None else each.data_ptr() for each in self._tensors(call)]
        parts = table.new_empty(self._part_words)
        arguments = self._struct.pack(
            *by_head,
            *(0 if lengths is None else lengths.data_ptr(), table.data_ptr(), parts.data_ptr()),
            *(faults.address(BAD_BLOCK), faults.address(BAD_LENGTH)),
            *(table.stride(0), call.key_limit, *self._sizes, self._scale, *listed),
        )
        for kernel, blocks in zip(self._kernels, self._grids, strict=True):
            kernel.launch_early(blocks, 32 * WARPS, arguments)


def _by_head(tensor: Tensor | None, axes: tuple[int, int]) -> list[int]:
    """With no address yet."""
    return [0, *(0 if tensor is None else tensor.stride(x) * (tensor.size(x) > 1) for x in axes)]


@functools.cache
def _kernels(form: Form, device: torch.device) -> tuple[nvrtc.Kernel, nvrtc.Kernel]:
    code = nvrtc.stored(forms.source_of(form))
    return (
        nvrtc.Kernel(code, "decode", "sm_90", {}, form.shared_bytes),
        nvrtc.Kernel(code, "merge", "sm_90", {}, forms.MERGING_BYTES),
    )
