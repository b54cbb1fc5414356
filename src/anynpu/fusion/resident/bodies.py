"""Builds a body, and keeps its indices as simple as their ranges allow.

Only then can an emitter see that neighbours in a vector are neighbours in memory, and a planner
that two views meet at the same element.
"""

import math
from collections.abc import Iterable, Sequence

import torch

from anynpu.fusion.form import Apply, Literal, Op
from anynpu.fusion.resident import form
from anynpu.fusion.resident.form import Axis, Index
from anynpu.fusion.views import Sizes, View

Coordinates = tuple[Index, ...]


class Builder:
    """Equal values are made once. Each is known by its position."""

    def __init__(self, rows: int, columns: int, width: int) -> None:
        self.rows, self.columns, self._width = rows, columns, width
        self.views: dict[View, int] = {}  # the operands
        self._values: list[form.Value] = []
        self._positions: dict[form.Value, int] = {}
        self._limits: dict[int, int] = {}  # of the values that indices are made of
        self.row = self._bounded(form.Coordinate(Axis.ROW), rows)
        vector = self._bounded(form.Coordinate(Axis.VECTOR), columns // width)
        element = self._bounded(form.Coordinate(Axis.ELEMENT), width)
        self.column = self.combine([(vector, width), (element, 1)])
        self._column_parts = {position for position, _ in self.column.terms}

    def body(self, result: int) -> form.Body:
        operands = (form.Operand(view.dtype, view.layout.is_aligned) for view in self.views)
        return form.Body(
            self.rows, self.columns, self._width, tuple(operands), tuple(self._values), result
        )

    def add(self, value: form.Value) -> int:
        position = self._positions.setdefault(value, len(self._values))
        if position == len(self._values):
            self._values.append(value)
        return position

    def apply(self, op: Op, *operands: int) -> int:
        return self.add(Apply(op, operands))

    def number(self, number: float) -> int:
        if not isinstance(number, float):
            return self.add(form.Integer(Index(int(number))))
        if number == 0 and math.copysign(1, number) < 0:  # which compares equal to 0.0
            return self.apply(Op.NEG, self.number(0.0))
        return self.add(Literal(number))

    def cast(self, operand: int, dtype: torch.dtype) -> int:
        value = self._values[operand]
        is_already = isinstance(value, form.Cast) and value.dtype == dtype
        return operand if is_already else self.add(form.Cast(operand, dtype))

    def operand(self, view: View) -> int:
        return self.views.setdefault(view, len(self.views))

    def checked(self, operand: int, limit: int, wraps: bool, message: str) -> Index:
        position = self.add(form.Checked(operand, limit, wraps, message))
        self._limits[position] = limit
        self._column_parts.add(position)  # for all that is known
        return Index(0, ((position, 1),))

    def is_same_along_row(self, index: Index) -> bool:
        return not any(position in self._column_parts for position, _ in index.terms)

    def largest(self, index: Index) -> int:
        return index.constant + sum((self._limits[at] - 1) * factor for at, factor in index.terms)

    def combine(self, parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
        """The sum of each index times its factor."""
        factors: dict[int, int] = {}
        for index, scale in parts:
            constant += index.constant * scale
            for position, factor in index.terms if scale else ():
                factors[position] = factors.get(position, 0) + factor * scale
        for position, factor in factors.items():
            value = self._values[position]
            if isinstance(value, form.Remainder):
                quotient = self._positions.get(form.Quotient(value.index, value.divisor), -1)
                if factors.get(quotient) == factor * value.divisor:
                    rest = [each for each in factors.items() if each[0] not in (position, quotient)]
                    return self.combine([(Index(constant, tuple(rest)), 1), (value.index, factor)])
        return Index(constant, tuple(sorted(factors.items())))

    def divide(self, index: Index, divisor: int) -> tuple[Index, Index]:
        """The quotient and the remainder."""
        whole, constant = divmod(index.constant, divisor)
        high = Index(whole, tuple((at, f // divisor) for at, f in index.terms if not f % divisor))
        low = Index(constant, tuple(each for each in index.terms if each[1] % divisor))
        if self.largest(low) < divisor:
            return high, low
        # What is too small to carry stays outside: (8v + e) // 64 is v // 8, if e is below 8.
        terms = sorted(low.terms, key=lambda each: each[1])
        for count in reversed(range(len(terms))):
            unit = math.gcd(divisor, *(factor for _, factor in terms[count:]))
            small = Index(constant % unit, tuple(terms[:count]))
            if self.largest(small) < unit:
                break
        inner = Index(constant // unit, tuple(sorted((at, f // unit) for at, f in terms[count:])))
        divisor //= unit
        quotient = self._derived(form.Quotient(inner, divisor), self.largest(inner) // divisor + 1)
        remainder = self._derived(form.Remainder(inner, divisor), divisor)
        high = self.combine([(high, 1), (quotient, 1)])
        return high, self.combine([(remainder, unit), (small, 1)])

    def offset(self, coordinates: Coordinates, strides: Sequence[int], start: int = 0) -> Index:
        return self.combine(zip(coordinates, strides, strict=True), start)

    def coordinates(self, offset: Index, sizes: Sizes, strides: Sequence[int]) -> Coordinates:
        """The inverse of `offset`, for a layout that repeats no element."""
        found = [Index()] * len(sizes)
        for axis in sorted(range(len(sizes)), key=lambda axis: -strides[axis]):
            if sizes[axis] > 1:
                found[axis], offset = self.divide(offset, strides[axis])
        return tuple(found)

    def flatten(self, coordinates: Coordinates, sizes: Sizes) -> Index:
        return self.offset(coordinates, dense_strides(sizes))

    def unflatten(self, index: Index, sizes: Sizes) -> Coordinates:
        return self.coordinates(index, sizes, dense_strides(sizes))

    def _bounded(self, value: form.Value, limit: int) -> Index:
        if limit == 1:
            return Index()
        position = self.add(value)
        self._limits[position] = limit
        return Index(0, ((position, 1),))

    def _derived(self, value: form.Quotient | form.Remainder, limit: int) -> Index:
        index = self._bounded(value, limit)
        if not self.is_same_along_row(value.index):
            self._column_parts.update(position for position, _ in index.terms)
        return index


def dense_strides(sizes: Sizes) -> Sizes:
    return tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
