"""Simplified indices, against the arithmetic that they stand for."""

import itertools
import random

import pytest

from anynpu.fusion.resident import form
from anynpu.fusion.resident.bodies import Builder
from anynpu.fusion.resident.form import Axis


def value_of(index, values, at):
    def own(value):
        if isinstance(value, form.Coordinate):
            return at[value.axis]
        return divmod(value_of(value.index, values, at), value.divisor)[
            isinstance(value, form.Remainder)
        ]

    return index.constant + sum(own(values[position]) * factor for position, factor in index.terms)


@pytest.mark.parametrize("seed", range(20))
def test_quotients_and_remainders_are_right_and_within_their_bounds(seed):
    draw, builder = random.Random(seed), Builder(5, 24, 4)
    places = [
        dict(zip(Axis, each, strict=True))
        for each in itertools.product(range(5), range(6), range(4))
    ]
    known = [
        (builder.row, [at[Axis.ROW] for at in places]),
        (builder.column, [4 * at[Axis.VECTOR] + at[Axis.ELEMENT] for at in places]),
    ]
    for _ in range(12):
        (a, first), (b, second) = draw.choices(known, k=2)
        scale, constant, divisor = draw.choices([1, 2, 3, 4, 8, 12, 24], k=3)
        sums = [x * scale + y + constant for x, y in zip(first, second, strict=True)]
        parts = builder.divide(builder.combine([(a, scale), (b, 1)], constant), divisor)
        known += zip(
            parts, zip(*(divmod(each, divisor) for each in sums), strict=True), strict=True
        )
    values = builder.body(0).values
    for index, expected in known:
        assert [value_of(index, values, at) for at in places] == list(expected)
        assert max(expected) <= builder.largest(index)


def test_a_reshape_and_its_inverse_leave_no_division():
    builder = Builder(6, 192, 8)
    flat = builder.combine([(builder.row, 192), (builder.column, 1)])
    assert builder.flatten(builder.unflatten(flat, (2, 3, 3, 64)), (2, 3, 3, 64)) == flat
