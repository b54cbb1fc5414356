"""Where a captured tensor lies, and how to reach it from another that holds its elements."""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from anynpu.native import core

Sizes = tuple[int, ...]

_ALIGNMENT = 16  # kernels are compiled for whether an address is a multiple of this


class Layout(NamedTuple):
    """All that a kernel knows of a tensor."""

    dtype: torch.dtype
    sizes: Sizes
    strides: Sizes
    is_aligned: bool = True

    def empty(self, device: torch.device) -> Tensor:
        offset = 0 if self.is_aligned else 1
        memory = torch.empty(
            offset + _span(self.sizes, self.strides), dtype=self.dtype, device=device
        )
        return memory.as_strided(self.sizes, self.strides, offset)

    def zeros(self, device: torch.device) -> Tensor:
        tensor = self.empty(device)
        tensor.as_strided([_span(self.sizes, self.strides)], [1]).zero_()
        return tensor


@dataclass(frozen=True, slots=True)
class View:
    # The allocation that it is in, or 0 if it lasts. Transient ones share no memory with others.
    transient: int
    start: int  # in bytes: the address, or if it is transient, the offset
    dtype: torch.dtype
    sizes: Sizes
    strides: Sizes
    operand: "core.Operand" = field(compare=False)
    end: int = field(init=False, compare=False)  # planners ask for it millions of times

    def __post_init__(self) -> None:
        size = _span(self.sizes, self.strides) * self.dtype.itemsize
        object.__setattr__(self, "end", self.start + size)

    @classmethod
    def of(cls, operand: "core.Operand") -> Self:
        dtype, sizes, strides, offset = operand.layout
        start = offset * dtype.itemsize + (0 if operand.transient else operand.storage[0])
        return cls(operand.transient, start, dtype, tuple(sizes), tuple(strides), operand)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_dense(self) -> bool:
        """Of one that repeats no element."""
        return self.numel * self.dtype.itemsize == self.end - self.start

    @property
    def layout(self) -> Layout:
        return Layout(self.dtype, self.sizes, self.strides, self.start % _ALIGNMENT == 0)

    @property
    def offset(self) -> int:
        """In elements, from the start of its storage."""
        first = 0 if self.transient else self.operand.storage[0]
        return (self.start - first) // self.dtype.itemsize

    def overlaps(self, other: "View") -> bool:
        """True also for views that only interleave."""
        return (
            self.transient == other.transient and self.start < other.end and other.start < self.end
        )

    def spans(self, other: "View") -> bool:
        """Whether the other has its type, and lies between its first element and its last."""
        is_alike = (self.transient, self.dtype) == (other.transient, other.dtype)
        return is_alike and self.start <= other.start and other.end <= self.end

    def repeats_elements(self) -> bool:
        """True also for some that do not, which only `as_strided` can make."""
        span = 1
        for stride, size in sorted(self._axes()):
            if stride < span:
                return True
            span += (size - 1) * stride
        return False

    def shaped(self, sizes: Sizes, strides: Sizes) -> "View":
        return replace(self, sizes=sizes, strides=strides)

    def whole_storage(self) -> "View":
        """Of a transient view."""
        count = self.operand.storage[1] // self.dtype.itemsize
        return replace(self, start=0, sizes=(count,), strides=(1,))

    def along(self, *dims: int) -> "View":
        """With its dimensions in that order. Any others must have a size of 1."""
        sizes, strides = (tuple(each[dim] for dim in dims) for each in (self.sizes, self.strides))
        return self.shaped(sizes, strides)

    def narrow(self, axis: int, first: int, length: int) -> "View":
        sizes = (*self.sizes[:axis], length, *self.sizes[axis + 1 :])
        distance = first * self.strides[axis] * self.dtype.itemsize
        return replace(self, start=self.start + distance, sizes=sizes)

    def halves(self, axis: int) -> list["View"]:
        half = self.sizes[axis] // 2
        return [self.narrow(axis, first, half) for first in (0, half)]

    def unsqueeze(self, axis: int) -> "View":
        sizes, strides = list(self.sizes), list(self.strides)
        sizes.insert(axis, 1)
        strides.insert(axis, 0)
        return self.shaped(tuple(sizes), tuple(strides))

    def broadcast_to(self, sizes: Sizes) -> "View":
        own = [step if size > 1 else 0 for size, step in zip(self.sizes, self.strides, strict=True)]
        return self.shaped(sizes, tuple(([0] * len(sizes) + own)[len(own) :]))

    def as_matrix(self, rows: int, columns: int) -> "View | None":
        """Its elements in their order, if strides can give them that shape.

        Those are the same for all views of the same matrix: 0 for one row, and 1 for one column.
        """
        axes: list[tuple[int, int]] = []
        for stride, size in self._axes():
            if axes and axes[-1][0] == stride * size:
                size *= axes.pop()[1]
            axes.append((stride, size))
        match axes or [(1, 1)]:
            case [(inner, _)]:
                outer = inner * columns
            case [(outer, count), (inner, _)] if count == rows:
                pass
            case _:
                return None
        return self.shaped((rows, columns), (outer if rows > 1 else 0, inner if columns > 1 else 1))

    def path_to(self, part: "View") -> "Path | None":
        """None unless views that Inductor sees through lead there. No element may be repeated."""
        if part == self:
            return Path()
        if part.dtype != self.dtype or not self.overlaps(part):
            return None
        wanted = {stride: size for stride, size in part._axes() if stride}
        axes = _split(_merged(self._axes()), set(wanted))
        if axes is None or len(wanted) != sum(stride > 0 for stride, _ in part._axes()):
            return None
        distance, odd = divmod(part.start - self.start, self.dtype.itemsize)
        slices = []
        for stride, size in axes:
            first, distance = divmod(distance, stride)
            slices.append((first, wanted.get(stride, 1)))
            if first < 0 or sum(slices[-1]) > size:
                return None
        if distance or odd:
            return None
        strides = [stride for stride, _ in axes]
        kept = [strides.index(stride) for stride in wanted]
        return Path(
            tuple(sorted(range(len(self.sizes)), key=lambda dim: -self.strides[dim])),
            tuple(size for _, size in axes),
            tuple(slices),
            (*kept, *(axis for axis in range(len(axes)) if axis not in kept)),
            tuple(
                size if stride else 1 for size, stride in zip(part.sizes, part.strides, strict=True)
            ),
            part.sizes,
        )

    def _axes(self) -> list[tuple[int, int]]:
        """The stride and size of each dimension that has more than one element."""
        return [
            (stride, size)
            for stride, size in zip(self.strides, self.sizes, strict=True)
            if size != 1
        ]


class Path(NamedTuple):
    """A chain of views. By default it leads nowhere else."""

    by_stride: Sizes | None = None
    axes: Sizes = ()
    slices: tuple[tuple[int, int], ...] = ()
    order: Sizes = ()
    unexpanded: Sizes = ()
    sizes: Sizes = ()

    def follow(self, tensor: Tensor) -> Tensor:
        if self.by_stride is None:
            return tensor
        tensor = tensor.permute(self.by_stride).view(self.axes)
        for axis, (first, length) in enumerate(self.slices):
            if length != self.axes[axis]:
                tensor = tensor.narrow(axis, first, length)
        tensor = tensor.permute(self.order).view(self.unexpanded)
        return tensor if self.sizes == self.unexpanded else tensor.expand(self.sizes)


def _span(sizes: Sizes, strides: Sizes) -> int:
    if 0 in sizes:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def _merged(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """From the smallest stride up, with neighbours that leave no gap as one."""
    merged: list[tuple[int, int]] = []
    for stride, size in sorted(axes):
        if merged and stride == math.prod(merged[-1]):
            merged[-1] = merged[-1][0], merged[-1][1] * size
        else:
            merged.append((stride, size))
    return merged


def _split(axes: list[tuple[int, int]], strides: set[int]) -> list[tuple[int, int]] | None:
    """Splits `axes` so that all of `strides` occur, and gives them from the largest down."""
    split = []
    for stride, size in reversed(axes):
        inside = {each for each in strides if each >= stride}
        strides = strides - inside
        for outer, inner in itertools.pairwise(
            [stride * size, *sorted(inside | {stride}, reverse=True)]
        ):
            if outer % inner:
                return None
            split.append((inner, outer // inner))
    return None if strides else split
