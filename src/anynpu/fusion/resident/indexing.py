"""Definitions of the operators that move elements: concatenation, gathers and scatters.

An index is checked where its element is computed. So those that take indices are stored.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from anynpu.fusion.form import Op
from anynpu.fusion.resident import form
from anynpu.fusion.resident.bodies import Coordinates
from anynpu.fusion.resident.definitions import Definition, Reader, Scatter, require
from anynpu.fusion.resident.form import Index
from anynpu.fusion.views import Sizes, View
from anynpu.fusion.work import Launch
from anynpu.ops.cache.reference import OUT_OF_RANGE

ANGLES = "anynpu::angles_at"
_MOST_PARTS = 4  # each element tries them all


def concatenation(launch: Launch) -> Iterator[Definition]:
    parts, (out,) = launch.arguments["tensors"], launch.writes
    require(len(parts) <= _MOST_PARTS, f"it has more than {_MOST_PARTS} inputs")
    require(all(each.dtype == out.dtype for each in parts), "its inputs have several dtypes")
    axis = launch.arguments["dim"] % len(out.sizes)
    parts = [each.unsqueeze(axis) for each in parts] if launch.kind == "stack" else parts
    starts = list(itertools.accumulate((each.sizes[axis] for each in parts[:-1]), initial=0))

    def compute(reader: Reader, at: Coordinates) -> int:
        builder, result = reader.builder, None
        for part, start in zip(parts, starts, strict=True):
            size = part.sizes[axis]
            if at[axis].constant >= start + size or builder.largest(at[axis]) < start:
                continue
            # It wraps around, so that a part which is not chosen is still read within its bounds.
            _, own = builder.divide(builder.combine([(at[axis], 1)], -start % size), size)
            value = reader.read(part, (*at[:axis], own, *at[axis + 1 :]))
            if result is not None:
                position = builder.add(form.Integer(at[axis]))
                is_earlier = builder.apply(Op.LESS, position, builder.number(start))
                value = builder.apply(Op.SELECT, is_earlier, result, value)
            result = value
        assert result is not None
        return result

    yield Definition(out, list(parts), compute)


class _Selection(NamedTuple):
    """Of `table`, whose axes from `axis` on are replaced by those that `indices` share."""

    table: View
    axis: int
    indices: list[View]
    wraps: bool
    message: str

    @property
    def sizes(self) -> Sizes:
        sizes, end = self.table.sizes, self.axis + len(self.indices)
        return (*sizes[: self.axis], *self.indices[0].sizes, *sizes[end:])

    def follow(self, reader: Reader, at: Coordinates) -> tuple[Coordinates, list[int]]:
        """The coordinates in the table, and the indices as they were given."""
        end = self.axis + len(self.indices[0].sizes)
        given = [reader.read(each, at[self.axis : end]) for each in self.indices]
        checked = (
            reader.builder.checked(each, limit, self.wraps, self.message)
            for each, limit in zip(given, self.table.sizes[self.axis :], strict=False)
        )
        return (*at[: self.axis], *checked, *at[end:]), given


def _selection(launch: Launch) -> _Selection:
    given, message = launch.arguments, launch.kind + OUT_OF_RANGE
    if launch.kind == ANGLES:
        return _Selection(given["cache"], 0, [given["positions"]], False, given["message"])
    table = given.get("self") or given["weight"]
    require(table.sizes, "it indexes a tensor with no dimensions")
    if launch.kind == "embedding":
        axis, indices = 0, [given["indices"]]
    elif "dim" in given:
        axis, indices = (
            given["dim"] % len(table.sizes),
            [given["index"] if given["index"].sizes else given["index"].unsqueeze(0)],
        )
    else:
        axes = [axis for axis, each in enumerate(given["indices"]) if each is not None]
        require(axes and axes[-1] - axes[0] < len(axes), "its indices are not side by side")
        axis, indices = axes[0], [given["indices"][axis] for axis in axes]
    _require_integers(indices)
    sizes = np.broadcast_shapes(*(each.sizes for each in indices))
    indices = [each.broadcast_to(sizes) for each in indices]
    return _Selection(table, axis, indices, launch.kind in ("index", "index_put"), message)


def _require_integers(indices: Sequence[object]) -> None:
    are_integers = (isinstance(x, View) and x.dtype in (torch.int32, torch.int64) for x in indices)
    require(all(are_integers), "it selects by a mask")


def selection(launch: Launch) -> Iterator[Definition]:
    (out,), chosen = launch.writes, _selection(launch)
    require(out.sizes == chosen.sizes, "it indexes a tensor with no dimensions")

    def compute(reader: Reader, at: Coordinates) -> int:
        return reader.read(chosen.table, chosen.follow(reader, at)[0])

    yield Definition(out, [chosen.table, *chosen.indices], compute, is_stored=True)


def gather(launch: Launch) -> Iterator[Definition]:
    table, indices, (out,) = launch.arguments["self"], launch.arguments["index"], launch.writes
    require(table.sizes and indices.sizes, "it indexes a tensor with no dimensions")
    axis = launch.arguments["dim"] % len(table.sizes)

    def compute(reader: Reader, at: Coordinates) -> int:
        given, message = reader.read(indices, at), launch.kind + OUT_OF_RANGE
        index = reader.builder.checked(given, table.sizes[axis], False, message)
        return reader.read(table, (*at[:axis], index, *at[axis + 1 :]))

    yield Definition(out, [table, indices], compute, is_stored=True)


def assignment(launch: Launch) -> Iterator[Definition]:
    chosen, source = (
        _selection(launch),
        launch.arguments.get("source") or launch.arguments["values"],
    )
    require(launch.writes == [chosen.table], "it copies the whole of its tensor")
    require(not launch.arguments.get("accumulate"), "it accumulates")
    is_plain = isinstance(source, View) and len(source.sizes) <= len(chosen.sizes)
    require(is_plain, "its values are on the host, or have spare dimensions")

    def place(reader: Reader, at: Coordinates) -> tuple[Index, int]:
        target, given = chosen.follow(reader, at)
        conditions = (
            _is_within(reader, each, -limit if chosen.wraps else 0, limit)
            for each, limit in zip(given, chosen.table.sizes[chosen.axis :], strict=False)
        )
        both = functools.partial(reader.builder.apply, Op.AND)
        condition = functools.reduce(both, conditions)
        return reader.builder.offset(target, chosen.table.strides), condition

    yield _scatter(chosen.table, source.broadcast_to(chosen.sizes), chosen.indices, place)


def cache_write(launch: Launch) -> Iterator[Definition]:
    key, value, keys, values, slots, caller = launch.arguments.values()
    require(not keys.overlaps(values), "its pools share memory")
    _require_integers([slots])
    for rows, pool in ((key, keys), (value, values)):
        require(rows.dtype == pool.dtype, "its pools have another dtype")
        place = functools.partial(_slot, rows, pool, slots, caller + OUT_OF_RANGE)
        yield _scatter(pool, rows, [slots], place)


def _slot(
    rows: View, pool: View, slots: View, message: str, reader: Reader, at: Coordinates
) -> tuple[Index, int]:
    """A negative slot is padding."""
    builder, capacity = reader.builder, pool.sizes[0] * pool.sizes[1]
    given = reader.read(slots, at[:1])
    slot = builder.checked(
        builder.apply(Op.MAX, given, builder.number(0)), capacity, False, message
    )
    channel = builder.unflatten(builder.flatten(at[1:], rows.sizes[1:]), pool.sizes[2:])
    target = builder.offset((*builder.divide(slot, pool.sizes[1]), *channel), pool.strides)
    return target, _is_within(reader, given, 0, capacity)


def _is_within(reader: Reader, value: int, start: int, end: int) -> int:
    builder = reader.builder
    above = builder.apply(Op.LESS, builder.number(start - 1), value)
    return builder.apply(Op.AND, above, builder.apply(Op.LESS, value, builder.number(end)))


def _scatter(
    target: View,
    source: View,
    indices: list[View],
    place: Callable[[Reader, Coordinates], tuple[Index, int]],
) -> Scatter:
    return Scatter(
        target,
        [source, *indices],
        lambda reader, at: reader.read(source, at),
        is_stored=True,
        sizes=source.sizes,
        place=place,
    )
