"""What tells a resident kernel its addresses. See `Arguments` in blocks.cuh."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from anynpu.fusion.emitters.cuda.resident.geometry import TILE, Geometry
from anynpu.fusion.resident import form

ROWS = np.dtype(
    [("address", "u8"), ("stride", "u4"), ("bytes", "u2"), ("count", "u1"), ("are_weights", "?")]
)
_ENDING = 65  # empty reads after a block's last, for the lanes that look ahead
# Other tensors up to this size are prefetched into the L2 cache, in their turn among the weights.
_LARGEST_PREFETCH = 2**22
_PREFETCH_BYTES = 2**14  # in one read
# Of a larger dense cache: for each block's keys, and for its values. Twice that if it has several
# items, since the phases before it are then longer.
_FIRST_KEY_BYTES = 2**15

Address = Callable[[form.Place], int]


def records(layout: Geometry, address: Address) -> np.ndarray:
    table = np.zeros((len(layout.node.phases), layout.words), np.uint64)
    for record, phase in zip(table, layout.node.phases, strict=True):
        words = []
        for step, first in _with_first_blocks(layout, phase):
            words += [step.stage + 1 | first << 32, *map(address, step.operands)]
        record[: len(words)] = words
    return table


def reads(layout: Geometry, address: Address) -> np.ndarray:
    """A row for each block."""
    parts, prefetched = [], set[form.Place]()
    patterns: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for phase in layout.node.phases:
        for step, first in _with_first_blocks(layout, phase):
            for place in step.operands:
                if (
                    place.tensor is not None
                    and place.size <= _LARGEST_PREFETCH
                    and place not in prefetched
                ):
                    prefetched.add(place)
                    own = _prefetches(address(place), place.size, layout.blocks)
                    parts.append(np.roll(own, len(prefetched), 0))
            stage = layout.node.stages[step.stage]
            if isinstance(stage, form.Attention) and not stage.page:
                parts.append(np.roll(_first_keys(stage, step, address, layout.blocks), first, 0))
            if isinstance(stage, form.Product):
                if step.stage not in patterns:
                    patterns[step.stage] = _slots(layout, stage)
                pattern, weights = patterns[step.stage]
                own = pattern.copy()
                own["address"] += np.array(list(map(address, step.weights)), np.uint64)[weights]
                parts.append(np.roll(own, first, 0))
    every = np.concatenate(parts, 1)
    exists = every["count"] > 0
    counts = exists.sum(1)
    table = np.zeros((layout.blocks, counts.max() + _ENDING), ROWS)
    table[np.arange(table.shape[1]) < counts[:, None]] = every[exists]
    return table


def _with_first_blocks(
    layout: Geometry, phase: tuple[form.Step, ...]
) -> Iterator[tuple[form.Step, int]]:
    first = 0
    for step in phase:
        yield step, first
        first = (first + layout.busy_blocks(layout.node.stages[step.stage])) % layout.blocks


def _slots(layout: Geometry, product: form.Product) -> tuple[np.ndarray, np.ndarray]:
    """By rank, in the order of `Product::multiply`. Addresses count from the weights given too."""
    share, tiles, size = layout.share(product), layout.tiles(product), product.dtype.itemsize
    depth, strides = product.depth * size, np.array(product.weight_strides) * size
    shape = (
        layout.blocks,
        math.ceil(share / (tiles * TILE)),
        math.ceil(depth / layout.chunk),
        tiles,
        len(strides),
    )
    rank, each_pass, chunk, tile, weights = np.indices(shape, sparse=True)
    row = rank * share + (each_pass * tiles + tile) * TILE
    end = np.minimum((rank + 1) * share, product.epilogue.columns)
    slots = np.zeros(shape, ROWS)
    slots["address"] = row * strides[weights] + chunk * layout.chunk
    slots["stride"] = strides[weights]
    slots["bytes"] = np.minimum(depth - chunk * layout.chunk, layout.chunk)
    slots["count"] = np.clip(end - row, 0, TILE)
    slots["are_weights"] = True
    return slots.reshape(layout.blocks, -1), np.broadcast_to(weights, shape)[0].flatten()


def _first_keys(
    stage: form.Attention, step: form.Step, address: Address, blocks: int
) -> np.ndarray:
    """By rank, where its first item begins. See `Attention::run`."""
    ahead = _FIRST_KEY_BYTES * (2 if stage.items > blocks else 1)
    rank, start, values = np.ix_(range(blocks), range(0, ahead, _PREFETCH_BYTES), (0, 1))
    split, pack = np.divmod(rank, stage.items // stage.splits)
    sequence, head = np.divmod(pack // stage.packs, stage.key_heads)
    share = math.ceil(stage.keys / (form.KEYS_AT_ONCE * stage.splits)) * form.KEYS_AT_ONCE
    keys = np.minimum(share, stage.keys - split * share)
    places, size = step.operands[1:3], stage.dtype.itemsize
    outer, inner, row = np.transpose([stage.key_strides, stage.value_strides]) * size
    is_wanted = [each.tensor is not None and each.size > _LARGEST_PREFETCH for each in places]
    is_one_run = row == (stage.key_size * size, stage.value_size * size)
    reads = np.zeros(np.broadcast(rank, start, values).shape, ROWS)
    offset = sequence * outer + head * inner + split * share * row + start
    reads["address"] = list(map(address, places)) + offset
    reads["bytes"] = np.clip(keys * row - start, 0, _PREFETCH_BYTES)
    reads["count"] = (reads["bytes"] > 0) & is_one_run & is_wanted
    return reads.reshape(blocks, -1)


def _prefetches(address: int, size: int, blocks: int) -> np.ndarray:
    """Of its whole vectors, which the blocks take in turns."""
    start = -(-address // form.ALIGNMENT) * form.ALIGNMENT
    end = (address + size) // form.ALIGNMENT * form.ALIGNMENT
    starts = np.arange(start, end, _PREFETCH_BYTES)
    prefetches = np.zeros(math.ceil(len(starts) / blocks) * blocks, ROWS)
    own = prefetches[: len(starts)]
    own["address"], own["count"] = starts, 1
    own["bytes"] = np.minimum(end - starts, _PREFETCH_BYTES)
    return prefetches.reshape(-1, blocks).T
