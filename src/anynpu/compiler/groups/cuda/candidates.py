"""The buckets of each kind of axis, and the configurations that are worth timing in each.

Every distinct configuration costs a compilation, so reductions choose from short fixed lists.
"""

from collections.abc import Iterator
from typing import NamedTuple

from anynpu.compiler.groups.cuda.description import Config
from anynpu.compiler.groups.plan import ceildiv

POINTWISE_BUCKETS = (2**15, 2**18, 2**21, 2**23)
TILED_BUCKETS = (16, 1024, 16384)
OUTER_BUCKETS = (8, 32, 64, 128, 512, 2048, 8192, 32768)
REDUCTION_BUCKETS = (32, *(2**power for power in (*range(7, 17), 18, 20, 22, 24)))


class Extent(NamedTuple):
    """The sizes that an axis has in one group."""

    least: int
    typical: int
    most: int | None


class Candidate(NamedTuple):
    config: Config
    grid_target: int = 1


class _Tile(NamedTuple):
    outer: int
    reduced: int
    warps: int


def _tiles(*tiles: tuple[int, int, int]) -> list[_Tile]:
    return [_Tile(*each) for each in tiles]


# By whether the reduced axis is the contiguous one.
_WHOLE = {
    True: _tiles(
        *((1, 8192, 32), (1, 4096, 32), (1, 4096, 16), (1, 2048, 16), (1, 1024, 8), (1, 1024, 4)),
        *((1, 512, 4), (1, 256, 2), (4, 128, 4), (32, 32, 4), (8, 32, 4)),
    ),
    False: _tiles(
        *((512, 2, 4), (128, 4, 8), (32, 16, 4), (32, 256, 32), (16, 512, 32), (8, 512, 16)),
        *((8, 64, 4), (4, 512, 8)),
    ),
}
_SPLIT = {
    True: _tiles((1, 16384, 32), (1, 4096, 32), (1, 2048, 16)),
    False: _tiles((128, 64, 16), (64, 256, 32), (32, 256, 16), (16, 512, 32), (8, 1024, 16)),
}
WIDEST_SPLIT_TILE = 128
# Each program of a split reads the partial results of all, as one tile of at most this size.
_MOST_PARTIALS = 4096
_MOST_SPLITS = 128
# Elements and warps of a tile that holds whole rows.
_PERSISTENT = ((1024, 4), (1024, 8), (2048, 4), (4096, 8), (1024, 1), (256, 2))


def power_of_2_above(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def persistent(outer: Extent, row: int, widest: int | None) -> list[Candidate]:
    """`widest` is the outer axis's size, if that is the same in every group."""
    row, candidates = power_of_2_above(row), []
    for elements, warps in _PERSISTENT:
        rows = max(1, elements // row)
        config = _config(_Tile(rows, row, min(32, warps * rows * row // elements)), widest)
        del config["R0_BLOCK"]  # the kernel has it as a constant
        candidates.append(Candidate(config))
    fitting = [each for each in candidates if each.config["XBLOCK"] <= outer.typical]
    return fitting or candidates[-1:]


def looped(
    outer: Extent, reduced: Extent, is_inner: bool, processors: int, widest: int | None
) -> list[Candidate]:
    length, tiles = power_of_2_above(reduced.typical), _WHOLE[is_inner]
    if is_inner:
        # Many rows fill the GPU by themselves, and then long tiles only cost registers.
        best = min(length, 2048 if outer.typical >= 2 * processors else 8192)
        shortest, longest = min(length, 8192) // 8, max(length, tiles[-1].reduced)
        fitting = [tile for tile in tiles if shortest <= tile.reduced <= longest]
        fitting.sort(key=lambda tile: tile.reduced > best)
    else:
        short = [tile for tile in tiles if tile.reduced <= max(2 * length, 64)]
        many = [tile for tile in short if ceildiv(outer.typical, tile.outer) >= processors // 4]
        fitting = many[:5] or [tile for tile in short if tile.outer <= 8]
        fitting.sort(key=lambda tile: ceildiv(outer.typical, tile.outer) < processors * 3 // 4)
    return [Candidate(_config(tile, widest)) for tile in fitting]


def split(
    outer: Extent, reduced: Extent, is_inner: bool, processors: int, widest: int | None
) -> Iterator[Candidate]:
    """All of a split's programs wait for each other, so there is at most one for a processor."""
    if outer.most is None:
        return
    for tile in _SPLIT[is_inner]:
        config = _config(tile, widest)
        width = config["XBLOCK"]
        wastes_lanes = width > max(outer.most, _SPLIT[is_inner][-1].outer) * 2
        is_long = reduced.typical >= 4 * tile.reduced
        if is_long and not wastes_lanes and 2 * ceildiv(outer.most, width) <= processors:
            most = min(_MOST_SPLITS, _MOST_PARTIALS // width)
            target = min(processors, most * ceildiv(outer.least, width))
            yield Candidate(config | {"RSPLIT": most}, target)


def _config(tile: _Tile, widest: int | None) -> Config:
    outer = min(tile.outer, power_of_2_above(widest or tile.outer))
    warps = max(1, min(tile.warps, outer * tile.reduced // 64))
    return {"XBLOCK": outer, "R0_BLOCK": tile.reduced, "num_warps": warps}
