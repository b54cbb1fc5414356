"""The Triton kernels, which serve every GPU from Ampere on. This file launches the forward one.

forward.py, tiles.py   the one forward kernel, for inference and training
plan.py, operands.py   its tiles and its arguments
backward.py, merge.py  training's backward pass, and `npu_attention_update`
"""

from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from anynpu.device import faults
from anynpu.engines.cuda import gpu, launches
from anynpu.native import core
from anynpu.ops.attention import items
from anynpu.ops.attention.description import BAD_BLOCK, BAD_LENGTH, Attention
from anynpu.ops.attention.triton import forward, operands, plan

_FAULTS = (BAD_BLOCK, BAD_LENGTH)
_LARGEST_HEAD = 1024
# Offsets within a tile, a page and a head are 32-bit.
_LARGEST_STRIDE_IN_A_TILE = 2**20
_LARGEST_PAGE_SPAN = 2**29
# Every program of a split launch reads all the items, in a vector of one of these sizes.
_ITEM_VECTORS = (128, 1024)


def accepts(call: Attention) -> bool:
    for keys in (call.key, call.value, call.key_rope):
        if keys is not None:
            (_, rows, _, runs, run), (_, row, _, across, along) = keys.shape, keys.stride()
            is_wide = runs * run > _LARGEST_HEAD or not run
            if is_wide or max(row, along, across if runs > 1 else 0) > _LARGEST_STRIDE_IN_A_TILE:
                return False
            if call.block_table is not None and rows * row > _LARGEST_PAGE_SPAN:
                return False
    for heads in (call.query, call.query_rope, call.out, call.key_scale, call.value_scale):
        if heads is not None and heads.stride(3) > _LARGEST_STRIDE_IN_A_TILE:
            return False
    return call.out.size(3) == call.value.size(3) * call.value.size(4)


def launch(call: Attention, sequences: items.Sequences, sizes: range, key_lengths: Tensor) -> bool:
    assert call.memo is not None
    size_class = plan.size_class(sizes[-1], sequences.few_rows)
    kind = ("triton", size_class, call.value.data_ptr() == call.key.data_ptr())
    if (launcher := call.memo.get(kind)) is None:
        launcher = call.memo[kind] = _Launcher(call, *size_class)
    for tile in launcher.tiles:
        table = items.table_of(sequences, sizes, tile.ROWS)
        try:
            launcher.run(call, tile, table, key_lengths, sizes[-1])
            return True
        except OutOfResources:  # only the compiler knows just how much shared memory it takes
            launcher.tiles = [each for each in launcher.tiles if each is not tile]
    return False


def _vector_for(count: int) -> int:
    return next(size for size in _ITEM_VECTORS if size >= count)


class _Launcher:
    """Of the calls with one signature and `plan.size_class`."""

    def __init__(self, call: Attention, rows: int, is_long: bool) -> None:
        device = gpu.of(call.out.device)
        self._form, self._is_long = plan.form_of(call), is_long
        self.tiles = plan.tiles_for(call, self._form, rows, is_long) if device.has_bf16 else []
        self._processors, self._strides = device.processors, operands.Strides(call)
        self._gpu = call.out.device.index
        self._compiled: dict[Any, Any] = {}

    def run(
        self, call: Attention, tile: plan.Tile, table: Tensor, lengths: Tensor, rows: int
    ) -> None:
        core.keep_for_kernels(table)
        form, count, (blocks, _, key_heads, _, _) = self._form, table.size(0), call.key.shape
        programs = max(1, tile.PROGRAMS_PER_SM * self._processors // key_heads)
        # One long context can outlast a full wave of decoding items. Larger tiles are many or even.
        most_to_split = programs // 2 if self._is_long else _ITEM_VECTORS[-1]
        scratch, vector = None, 0
        if count <= most_to_split and call.key_limit > tile.LEAST_STEPS * tile.KEYS:
            # Items of one part need no slot, and no other has twice the parts that it calls for.
            slots = 2 * programs * key_heads * tile.ROWS
            sums, parts = slots * form.VALUE_WIDTH, slots * (form.VALUE_WIDTH + 2)
            data = table.new_empty(parts + 2 * count, dtype=torch.float32)
            scratch, vector = operands.Scratch(data, sums, parts), _vector_for(count)
        key_blocks = value_blocks = None
        if tile.TMA:
            key_blocks = operands.for_tma(call.key, tile.KEYS, form.MAIN)
            value_blocks = operands.for_tma(call.value, tile.KEYS, form.VALUE_WIDTH)
        results, pages = self._strides.results(call), call.block_table
        slots_of_faults = (None, None) if pages is None else map(faults.slot, _FAULTS)
        self._start(
            forward.attend,
            (tile, vector),
            ((count + programs if scratch else count) * key_heads, 1, 1),
            *(self._strides.inputs(call), key_blocks, value_blocks, results, scratch),
            *(table, lengths, pages, *slots_of_faults, call.scale, count, call.key_limit, blocks),
            *(0 if pages is None else pages.stride(0), call.before, call.after, programs),
            *(key_heads, form, tile, vector),
            num_warps=tile.WARPS,
            # Triton gives half of the stages to the loads of block ids.
            num_stages=tile.STAGES if pages is None else 2 * tile.STAGES - 1,
            launch_pdl=tile.PDL,
        )
        if scratch:
            rows = min(rows, tile.ROWS)
            across_rows = min(rows, max(1, 8 * self._processors // (count * key_heads)))
            self._start(
                forward.merge,
                (tile, "merge"),
                (count, key_heads, across_rows),
                *(results, scratch, table, rows, form, tile),
                num_stages=1,
                launch_pdl=tile.PDL,
            )

    def _start(self, kernel: Any, variant: Any, grid: Any, *args: Any, **options: Any) -> None:
        """Triton takes longer to find its compiled kernel than the rest of the call does."""
        if compiled := self._compiled.get(variant):
            launches.again(compiled, self._gpu, grid, args)
        else:
            self._compiled[variant] = kernel[grid](*args, **options)
