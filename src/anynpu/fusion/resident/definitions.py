"""What launches compute, element by element. Nothing here says where or when."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from anynpu.fusion.form import Accumulator, Literal, Op
from anynpu.fusion.passes.formulas import Term
from anynpu.fusion.resident import form
from anynpu.fusion.resident.bodies import Builder, Coordinates, dense_strides
from anynpu.fusion.resident.form import Index
from anynpu.fusion.views import Sizes, View

# Larger tensors are not bound by latency, and have faster kernels of their own.
MOST_ELEMENTS = 2**21
LONGEST_ROW = 2**14  # that is reduced: it stays in a block's registers

_scratch_numbers = itertools.count(-1, -1)


class Unfit(Exception):
    """Why a launch cannot be part of a resident kernel."""


class Reader(Protocol):
    """Evaluates a definition in some stage."""

    builder: Builder

    def read(self, view: View, at: Coordinates) -> int:
        """An element of one of the definition's `reads`."""

    def whole_row(self, row: Index, rows: int, columns: int) -> Index:
        """The flat index of this stage's element in a row that is to be reduced."""

    def sum(self, at: Coordinates) -> int:
        """Of the definition's own product."""


@dataclass(eq=False)
class Definition:
    """Of each element of `view`."""

    view: View
    reads: list[View]
    compute: Callable[[Reader, Coordinates], int]
    # An element depends on no other element of a read that is as large.
    is_pointwise: bool = False
    is_statistic: bool = False  # it has one element for each row, beside its launch's main result
    is_stored: bool = False  # whoever reads it
    is_copy: bool = False  # of its one read
    # Views that `compute` asks for, and those among `reads` that hold the same.
    moved: dict[View, View] = field(default_factory=dict)

    @property
    def domain(self) -> Sizes:
        """Of the coordinates that `compute` takes."""
        return self.view.sizes


@dataclass(eq=False, kw_only=True)
class Scatter(Definition):
    """Of some elements of `view`. `compute` and `place` take coordinates within `sizes`."""

    sizes: Sizes
    # Where in `view` it goes, and a condition for that.
    place: Callable[[Reader, Coordinates], tuple[Index, int]]

    @property
    def domain(self) -> Sizes:
        return self.sizes


@dataclass(eq=False, kw_only=True)
class Projection(Definition):
    """A matrix, which is `x @ weights.T` and what its launch does with that."""

    x: View
    weights: View


@dataclass(eq=False)
class Attending:
    stage: form.Attention
    reads: list[View]  # which must be in memory
    writes: list[View]
    operands: list[View]


Node = Definition | Attending


def reads_of(node: Node) -> list[View]:
    return [*node.reads, node.x] if isinstance(node, Projection) else node.reads


def writes_of(node: Node) -> list[View]:
    return node.writes if isinstance(node, Attending) else [node.view]


def scratch(dtype: torch.dtype, sizes: Sizes) -> View:
    """Memory that no launch names."""
    no_operand: Any = None
    return View(next(_scratch_numbers), 0, dtype, sizes, dense_strides(sizes), no_operand)


def by_formula(view: View, term: Term) -> Definition:
    """The term's views have the shape of `view`."""

    def compute(reader: Reader, at: Coordinates) -> int:
        return evaluate(reader, term, at)

    reads, is_copy = list(dict.fromkeys(term.reads())), isinstance(term.source, View)
    return Definition(view, reads, compute, is_pointwise=True, is_copy=is_copy)


def by_rows(view: View, term: Term, sizes: Sizes, columns: int) -> Definition:
    """The term's views have `sizes`. `view` has as many elements, or one for each row."""
    require(columns <= LONGEST_ROW, f"it reduces more than {LONGEST_ROW} elements")
    rows = math.prod(sizes) // columns

    def compute(reader: Reader, at: Coordinates) -> int:
        builder = reader.builder
        flat = builder.flatten(at, view.sizes)
        row = flat if view.numel == rows else builder.divide(flat, columns)[0]

        def whole_row() -> Coordinates:
            return builder.unflatten(reader.whole_row(row, rows, columns), sizes)

        own = () if view.numel == rows and columns > 1 else builder.unflatten(flat, sizes)
        return evaluate(reader, term, own, whole_row)

    return Definition(view, list(dict.fromkeys(term.reads())), compute)


def evaluate(
    reader: Reader,
    term: Term,
    at: Coordinates,
    whole_row: Callable[[], Coordinates] | None = None,
) -> int:
    builder = reader.builder

    @functools.cache  # formulas use a term many times
    def value(term: Term, at: Coordinates) -> int:
        match source := term.source:
            case View():
                return reader.read(source, at)
            case Literal(number):
                return builder.number(number)
            case Accumulator():
                return reader.sum(at)
            case torch.dtype():
                return builder.cast(value(term.operands[0], at), source)
        if source in (Op.ROW_SUM, Op.ROW_MAX):
            assert whole_row
            at = whole_row()
        return builder.apply(source, *(value(each, at) for each in term.operands))

    return value(term, at)


def cast(term: Term, dtype: torch.dtype) -> Term:
    is_already = isinstance(term.source, View) and term.source.dtype == dtype
    return term if is_already else Term(dtype, (term,))


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unfit(reason)


def has_vectors(view: View, strides: Sequence[int]) -> bool:
    """Whether its last axis is whole vectors, wherever these strides lead."""
    steps = (view.start, *(each * view.dtype.itemsize for each in (view.sizes[-1], *strides)))
    return view.strides[-1] == 1 and not any(each % form.ALIGNMENT for each in steps)
