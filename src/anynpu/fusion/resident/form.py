"""The typed form of a resident kernel: one block for each processor, from its start to its end.

Its work is a list of *phases*, with a barrier for all blocks between them. A phase is a list of
*steps* that do not depend on each other. A step runs a *stage* on some operands. Stages have no
addresses, so a model's layers share them.
"""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from anynpu.fusion.form import Apply, Literal

ALIGNMENT = 16  # of a vector, in bytes
KEYS_AT_ONCE = 16  # that a warp takes. They lie in one split, and in one block of a pool.
MOST_ROWS = 32  # of a product
MOST_WEIGHTS = 4
NO_WEIGHT = torch.finfo(torch.float32).min  # stands for the logarithm of 0
MOST_WORDS = 255  # of a phase: one for each step, and one for each of its operands


class Index(NamedTuple):
    """`constant`, plus each of some values times a factor. None of them is negative."""

    constant: int = 0
    terms: tuple[tuple[int, int], ...] = ()  # a value's position, and its factor


class Axis(enum.Enum):
    """A body's elements are rows of vectors."""

    ROW = enum.auto()
    VECTOR = enum.auto()
    ELEMENT = enum.auto()


@dataclass(frozen=True, slots=True)
class Coordinate:
    axis: Axis


@dataclass(frozen=True, slots=True)
class Quotient:
    index: Index
    divisor: int


@dataclass(frozen=True, slots=True)
class Remainder:
    index: Index
    divisor: int


@dataclass(frozen=True, slots=True)
class Checked:
    """An integer as an index below `limit`. Any other is reported as a fault, and becomes 0."""

    operand: int
    limit: int
    wraps: bool  # a negative one counts from the end
    message: str


@dataclass(frozen=True, slots=True)
class Integer:
    """An index as an integer. Its constant may be negative."""

    index: Index


@dataclass(frozen=True, slots=True)
class Load:
    operand: int
    index: Index


@dataclass(frozen=True, slots=True)
class Cast:
    operand: int
    dtype: torch.dtype


@dataclass(frozen=True, slots=True)
class Sum:
    """Of a product, at this row and column."""

    weights: int  # their position


@dataclass(frozen=True, slots=True)
class Statistic:
    """Of this row, from the product's prologue."""


# Every floating type is held as a float32, and every integer as an int64. A `Literal` is a float.
Value = (
    Coordinate
    | Quotient
    | Remainder
    | Checked
    | Integer
    | Load
    | Cast
    | Sum
    | Statistic
    | Literal
    | Apply
)


class Operand(NamedTuple):
    dtype: torch.dtype
    is_aligned: bool


@dataclass(frozen=True)
class Store:
    operand: int
    index: Index
    condition: int | None = None


@dataclass(frozen=True)
class Body:
    """In SSA form: what is computed for each element of a matrix."""

    rows: int
    columns: int
    width: int  # of a vector
    operands: tuple[Operand, ...]
    values: tuple[Value, ...]
    result: int


@dataclass(frozen=True)
class Map:
    """The blocks share out its rows."""

    body: Body
    store: Store


@dataclass(frozen=True)
class Prologue:
    """Every block computes all of it, for the products that come next. That spares a barrier."""

    body: Body
    dtype: torch.dtype
    # A float that is the same all along a row, such as its scale. Their epilogues may read it.
    statistic: int | None = None


@dataclass(frozen=True)
class Product:
    """`rows @ weights.T` for one or more weights of one shape, and an epilogue on their sums.

    The blocks share out the columns. Weights are read ahead, while earlier phases are running.
    """

    dtype: torch.dtype
    depth: int
    weight_strides: tuple[int, ...]
    # The rows are a further operand, with this stride. If it is None they are the last prologue's.
    row_stride: int | None
    epilogue: Body
    store: Store
    fraction: float = 1  # of the blocks: the products of a phase run side by side


@dataclass(frozen=True)
class Attention:
    """A few queries of each sequence, on a dense or paged KV cache.

    The operands are query, key, value and out, then any bias, block table and lengths, and with
    `splits` the logarithm of each split's total weight. A query that sees nothing gets 0.
    """

    dtype: torch.dtype
    sequences: int
    heads: int
    queries: int
    key_heads: int
    key_size: int
    value_size: int
    keys: int  # that a sequence has room for
    scale: float
    query_strides: tuple[int, ...]  # of a sequence, a head and a query
    key_strides: tuple[int, ...]  # of a sequence or a block, a head and a key
    value_strides: tuple[int, ...]
    out_strides: tuple[int, ...]
    bias_strides: tuple[int, ...] | None = None  # as the query's, and of a key
    page: int = 0  # the keys in a block, if there is a table
    pool: int = 0  # the blocks
    table_strides: tuple[int, ...] = ()
    lengths: tuple[int, ...] | None = None  # with a table: None if they are an operand
    # If above 1, `out` is dense float32 with a further first axis, for these parts of the keys.
    splits: int = 1
    # Each sequence uses only as many of those as its length calls for. The rest have no `out`.
    is_ragged: bool = False

    @property
    def group(self) -> int:
        """The queries that share a key head."""
        return self.heads // self.key_heads * self.queries

    @property
    def packs(self) -> int:
        """Of up to 8 queries, in a group."""
        return math.ceil(self.group / 8)

    @property
    def items(self) -> int:
        """A block takes one at a time."""
        return self.sequences * self.key_heads * self.packs * self.splits


Stage = Map | Prologue | Product | Attention


class Place(NamedTuple):
    tensor: int | None  # among the kernel's, or None for its workspace
    offset: int  # in bytes
    size: int


class Step(NamedTuple):
    stage: int
    operands: tuple[Place, ...]
    weights: tuple[Place, ...] = ()


@dataclass(frozen=True)
class Resident:
    stages: tuple[Stage, ...]
    phases: tuple[tuple[Step, ...], ...]
    workspace: int  # bytes
    reads: int  # it takes as many tensors, and then those that it writes
    writes: int

    @property
    def written(self) -> list[int]:
        return list(range(self.reads, self.reads + self.writes))
