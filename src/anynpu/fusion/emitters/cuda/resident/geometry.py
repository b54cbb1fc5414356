"""How a resident kernel shares out its work among blocks and threads, and its shared memory."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from anynpu.fusion.resident import form
from anynpu.ops.core.rows import power_of_2

WARPS = 8
THREADS = 32 * WARPS
COPIERS = 2
ALL_THREADS = THREADS + 32 * (1 + COPIERS)
TILE = 8  # the rows of weights in a slot of the ring
_TILES_IN_A_PASS = 8  # their sums stay in registers
_PADDING = 64  # after a row in shared memory
_OTHER_BYTES = 512  # of `Shared`: its signals, and what warps exchange


class Team(NamedTuple):
    """The threads that take a row of a body."""

    size: int
    turns: int  # the vectors of each thread
    units: int


def team_of(stage: form.Map | form.Prologue) -> Team:
    body = stage.body
    vectors = body.columns // body.width
    most = THREADS // power_of_2(body.rows) if isinstance(stage, form.Prologue) else THREADS
    size = min(power_of_2(vectors), most)
    return Team(size, math.ceil(vectors / size), math.ceil(body.rows * size / THREADS))


def staged_pitch(row_bytes: int) -> int:
    return math.ceil(row_bytes / 128) * 128 + _PADDING


@dataclass(frozen=True)
class Geometry:
    node: form.Resident
    blocks: int
    shared_memory: int  # that a block may have

    @property
    def has_many_rows(self) -> bool:
        products = (each for each in self.node.stages if isinstance(each, form.Product))
        return any(each.epilogue.rows > 16 for each in products)

    @property
    def chunk(self) -> int:
        """The bytes of a row in a slot. A warp keeps two chunks of its rows in registers."""
        return 1024 if self.has_many_rows else 2048

    @property
    def words(self) -> int:
        steps = (sum(1 + len(step.operands) for step in phase) for phase in self.node.phases)
        return 1 + max(steps)

    @property
    def staged(self) -> int:
        prologues = (each for each in self.node.stages if isinstance(each, form.Prologue))
        sizes = (x.body.rows * staged_pitch(x.body.columns * x.dtype.itemsize) for x in prologues)
        return max(sizes, default=0)

    @property
    def scratch(self) -> int:
        return math.ceil(max(map(self._scratch_for, self.node.stages)) / 16) * 16

    @property
    def slots(self) -> int:
        free = self.shared_memory - self.scratch - 8 * self.words - _OTHER_BYTES
        slots = free // (TILE * (self.chunk + _PADDING))
        if slots < COPIERS:
            raise MemoryError(f"it needs more than {self.shared_memory} bytes of shared memory")
        return slots

    def share(self, product: form.Product) -> int:
        """The columns of each block. The last ones have fewer, or none."""
        blocks = max(math.floor(self.blocks * product.fraction + 1e-9), 1)
        return max(math.ceil(product.epilogue.columns / blocks), TILE)

    def tiles(self, product: form.Product) -> int:
        """Of each of its weights, in a pass."""
        needed = math.ceil(self.share(product) / TILE)
        passes = math.ceil(needed / (_TILES_IN_A_PASS // len(product.weight_strides)))
        return math.ceil(needed / passes)

    def busy_blocks(self, stage: form.Stage) -> int:
        """The next step of the phase begins at the block after them."""
        match stage:
            case form.Map():
                return team_of(stage).units
            case form.Product():
                return math.ceil(stage.epilogue.columns / self.share(stage))
        return stage.items if isinstance(stage, form.Attention) else 0

    def _scratch_for(self, stage: form.Stage) -> int:
        """The kernel checks these when it is compiled."""
        if isinstance(stage, form.Attention):
            return 4 * WARPS * min(stage.group, 8) * (stage.value_size + 6)
        if isinstance(stage, form.Product):
            rows, pitch = stage.epilogue.rows, self.tiles(stage) * TILE | 8
            parts = WARPS // 2 if rows > 16 else WARPS
            return self.staged + 4 * parts * len(stage.weight_strides) * rows * pitch
        return 0
