"""Attention on the `cuda` engine.

kernels.py, tiles.py   the Triton kernels
plan.py       which tiles they get
items.py, operands.py   their arguments

Sequences with few queries and those with many get a launch each. What is launched never depends on
the lengths of the keys, so an update to those neither compiles nor changes a graph's nodes.
"""

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from anynpu.native import core
from anynpu.ops.attention.inference.cuda import items, kernels, operands, plan
from anynpu.ops.attention.inference.description import Attention
from anynpu.ops.attention.inference.launch import submit_as_task

_OLDEST_GENERATION = 8  # for bfloat16 products and asynchronous copies
_LARGEST_HEAD = 1024
# Offsets within a tile, a page and a head are 32-bit.
_LARGEST_STRIDE_IN_A_TILE = 2**20
_LARGEST_PAGE_SPAN = 2**29
# Every program of a split launch reads all the items, in a vector of one of these sizes.
_ITEM_VECTORS = (128, 1024)


def accepts(call: Attention) -> bool:
    if (
        not call.is_common
        or plan.gpu_at(core.hardware_index(call.out.get_device())).generation < _OLDEST_GENERATION
    ):
        return False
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


def submit(call: Attention) -> None:
    submit_as_task(attend, call)


def attend(call: Attention) -> None:
    """Takes CUDA tensors."""
    form, device, lengths = plan.form_of(call), call.out.device, call.key_lengths
    has_packed_keys = call.packed and call.block_table is None
    sequences = items.Sequences(
        call.query_lengths,
        None if call.packed else call.query.size(1),
        lengths if has_packed_keys and isinstance(lengths, tuple) else None,
        form.GROUP,
        device,
    )
    if isinstance(lengths, tuple):
        lengths = items.lengths_on(device, lengths)
        core.keep_for_kernels(lengths)
    table = call.block_table
    if table is not None and table.stride(1) != 1:
        call = call._replace(block_table=table.contiguous())
    for sizes in items.by_size(sequences, plan.few_rows(form)):
        tiles = plan.tiles_for(call, form, sizes[-1])
        for tile in tiles:
            try:
                table = items.table_of(sequences, sizes, tile.ROWS)
                _launch(call, form, tile, table, lengths.contiguous(), sizes[-1])
                break
            except OutOfResources:  # only the compiler knows just how much shared memory it takes
                if tile is tiles[-1]:
                    raise


def _launch(
    call: Attention, form: plan.Form, tile: plan.Tile, table: Tensor, lengths: Tensor, rows: int
) -> None:
    core.keep_for_kernels(table)
    count, key_heads = table.size(0), call.key.size(2)
    processors = plan.gpu_at(table.get_device()).processors
    programs = max(1, tile.PROGRAMS_PER_SM * processors // key_heads)
    # One long context can outlast a full wave of decoding items. Larger tiles are many or even.
    most_to_split = _ITEM_VECTORS[-1] if rows <= plan.few_rows(form) else programs // 2
    splits = count <= most_to_split and call.key_limit > tile.LEAST_STEPS * tile.KEYS

    scratch = None
    if splits:
        # Items of one part need no slot, and no other has twice the parts that its steps call for.
        slots = 2 * programs * key_heads * tile.ROWS
        scratch = operands.Scratch(
            table.new_empty(2 * count),
            table.new_empty(2 * slots, dtype=torch.float32),
            table.new_empty(slots * form.VALUE_WIDTH, dtype=torch.float32),
        )
    key_blocks = value_blocks = None
    if tile.BULK_COPIES:
        key_blocks = operands.in_bulk(call.key, tile.KEYS, form.MAIN)
        value_blocks = operands.in_bulk(call.value, tile.KEYS, form.VALUE_WIDTH)
    results, pages = operands.results_of(call), call.block_table
    kernels.attend[((count + programs if splits else count) * key_heads,)](
        *(operands.inputs_of(call), key_blocks, value_blocks, results, scratch),
        *(table, lengths, pages, call.scale, count, call.key_limit, call.key.size(0)),
        *(0 if pages is None else pages.stride(0), call.before, call.after, programs, key_heads),
        *(form, tile, next(size for size in _ITEM_VECTORS if size >= count) if splits else 0),
        num_warps=tile.WARPS,
        # Triton gives half of the stages to the loads of block ids.
        num_stages=tile.STAGES if pages is None else 2 * tile.STAGES - 1,
        launch_pdl=tile.OVERLAPS_LAUNCHES,
    )
    if splits:
        rows = min(rows, tile.ROWS)
        across_rows = min(rows, max(1, 8 * processors // (count * key_heads)))
        kernels.merge[count, key_heads, across_rows](
            results,
            scratch,
            table,
            rows,
            form,
            tile,
            num_stages=1,
            launch_pdl=tile.OVERLAPS_LAUNCHES,
        )
