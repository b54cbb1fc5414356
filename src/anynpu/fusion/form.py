"""The typed form: all that a super kernel computes, in no kernel language and with no address.

Passes make a *node* for each kernel, and an engine's emitter builds it. A kernel takes the tensors
that it reads, and then those that it writes. A model's layers have equal nodes, whose repr is the
key of caches.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from anynpu.fusion.views import Layout, Path

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Buffer:
    position: int  # among the kernel's tensors
    layout: Layout
    # No other kernel of its piece writes it, so it may be read while earlier ones are running.
    is_constant: bool = False


class Op(enum.Enum):
    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    DIV = enum.auto()
    NEG = enum.auto()
    EXP = enum.auto()
    ERF = enum.auto()
    TANH = enum.auto()
    SIGMOID = enum.auto()
    SQRT = enum.auto()
    RSQRT = enum.auto()
    RELU = enum.auto()  # it keeps NaN
    ROW_SUM = enum.auto()  # each element becomes the sum of its row
    # The rest are only in a resident kernel. Its largest and smallest keep NaN too.
    ROW_MAX = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    ABS = enum.auto()
    COS = enum.auto()
    SIN = enum.auto()
    ROUND = enum.auto()  # ties go to even
    EQUAL = enum.auto()
    LESS = enum.auto()
    NOT = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    SELECT = enum.auto()  # as `torch.where`


@dataclass(frozen=True)
class Load:
    """The buffer has the expression's shape, with a stride of 0 where it is broadcast."""

    buffer: Buffer


@dataclass(frozen=True)
class Literal:
    number: float


@dataclass(frozen=True)
class Accumulator:
    """The sums of a GEMM."""


@dataclass(frozen=True)
class Apply:
    op: Op
    operands: tuple[int, ...]  # the positions of earlier values


@dataclass(frozen=True)
class Round:
    """To the nearest number of `dtype`, where eager code would have stored a tensor of it."""

    operand: int
    dtype: torch.dtype


Value = Load | Literal | Accumulator | Apply | Round


@dataclass(frozen=True)
class Expression:
    """In SSA form. Every value is a float32 matrix of `shape`."""

    shape: tuple[int, int]
    values: tuple[Value, ...]
    result: int

    @property
    def buffers(self) -> list[Buffer]:
        return [each.buffer for each in self.values if isinstance(each, Load)]


@dataclass(frozen=True)
class Gemm:
    """`out = epilogue(prologue @ weights.T)`. With one row it is a GEMV.

    `out` shares no memory with the others, except that the epilogue may load those very elements.
    """

    weights: Buffer  # (N, K)
    prologue: Expression  # (rows, K), whose result is exact in the weights' dtype
    epilogue: Expression  # (rows, N), with no ROW_SUM. It adds any bias.
    out: Buffer  # (rows, N)

    @property
    def buffers(self) -> list[Buffer]:
        return [self.weights, *self.prologue.buffers, *self.epilogue.buffers, self.out]


@dataclass(frozen=True)
class DenseAttention:
    """Decoding: each of B sequences has one query, whose N heads share G key heads (GQA)."""

    query: Buffer  # (B, N, D)
    key: Buffer  # (B, keys, G, D)
    value: Buffer  # (B, keys, G, Dv)
    bias: Buffer | None  # (B, N, keys), added to the scaled scores
    out: Buffer  # (B, N, Dv)
    scale: float


@dataclass(frozen=True)
class PagedAttention:
    """The same from a paged KV cache. A sequence with no keys gets 0."""

    query: Buffer  # (B, N, D)
    key: Buffer  # (blocks, page, G, D)
    value: Buffer  # (blocks, page, G, Dv)
    block_table: Buffer  # int32 (B, width): key j is in block [b, j // page]
    key_lengths: Buffer | tuple[int, ...]  # int32 (B,)
    out: Buffer  # (B, N, Dv)
    scale: float


@dataclass(frozen=True)
class Part:
    tensor: int  # among a run's reads, its writes and then its locals
    path: Path


@dataclass(frozen=True)
class Constant:
    """A 0-dimensional tensor that was on the host."""

    value: float
    dtype: torch.dtype


@dataclass(frozen=True)
class Number:
    """An element of a run's last argument."""

    position: int
    # With none, it would be rounded to the dtype of a half-precision tensor.
    dimensions: int


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]  # of torch.ops.aten or torch.ops.anynpu
    positional: list[Any]
    keywords: dict[str, Any]
    results: list[Part | None]  # empty if it works in place

    def __repr__(self) -> str:
        return f"{self.results} = {self.function}({self.positional}, {self.keywords})"


@dataclass(frozen=True)
class Run:
    """Calls of pointwise, reducing and indexing operators, in order, on tensors of any shape."""

    reads: tuple[Layout, ...]
    writes: tuple[Layout, ...]
    locals: tuple[Layout, ...]  # nothing else sees them
    numbers: int
    calls: tuple[Call, ...]
    # Integers are promoted to it.
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    @property
    def arguments(self) -> list[Layout]:
        numbers = [Layout(torch.float32, (self.numbers,), (1,))] if self.numbers else []
        return [*self.reads, *self.writes, *numbers]

    @property
    def written(self) -> list[int]:
        return list(range(len(self.reads), len(self.reads) + len(self.writes)))


Node = Gemm | DenseAttention | PagedAttention | Run
