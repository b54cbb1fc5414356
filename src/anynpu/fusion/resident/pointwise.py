"""Definitions of pointwise operators, norms and rotations."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from anynpu.fusion.form import FLOATS, Literal, Op
from anynpu.fusion.passes import formulas
from anynpu.fusion.passes.formulas import Term, apply
from anynpu.fusion.resident import form
from anynpu.fusion.resident.bodies import Coordinates
from anynpu.fusion.resident.definitions import (
    Definition,
    Reader,
    by_formula,
    by_rows,
    cast,
    require,
)
from anynpu.fusion.views import Sizes, View
from anynpu.fusion.work import Launch


def _clamped(x: Term, low: Term | None, high: Term | None) -> Term:
    x = apply(Op.MAX, x, low) if low else x
    return apply(Op.MIN, x, high) if high else x


def _at_most(x: Term, other: Term) -> Term:
    return apply(Op.OR, apply(Op.LESS, x, other), apply(Op.EQUAL, x, other))


# These leave their numbers in float32.
_ARITHMETIC: formulas.Formulas = formulas.POINTWISE | {
    "abs": functools.partial(apply, Op.ABS),
    "cos": functools.partial(apply, Op.COS),
    "round": lambda x, decimals=0: None if decimals else apply(Op.ROUND, x),
    "rsub": lambda x, other, alpha: other - x if alpha == 1 else None,
    "sin": functools.partial(apply, Op.SIN),
}
_ON_INTEGERS = ("abs", "add", "mul", "neg", "rsub", "sub")
_PARAMETERS = ("alpha", "approximate", "decimals", "exponent", "rounding_mode")
# These first round their numbers to the type of their tensors.
_EXACT: formulas.Formulas = {
    "clamp": _clamped,
    "clamp_max": functools.partial(apply, Op.MIN),
    "clamp_min": functools.partial(apply, Op.MAX),
    "eq": functools.partial(apply, Op.EQUAL),
    "ge": lambda x, other: _at_most(other, x),
    "gt": lambda x, other: apply(Op.LESS, other, x),
    "le": _at_most,
    "lt": functools.partial(apply, Op.LESS),
    "maximum": functools.partial(apply, Op.MAX),
    "minimum": functools.partial(apply, Op.MIN),
    "ne": lambda x, other: apply(Op.NOT, apply(Op.EQUAL, x, other)),
}
_LOGICAL = {
    f"{family}_{op.name.lower()}": op
    for family in ("bitwise", "logical")
    for op in (Op.AND, Op.OR, Op.NOT)
}
_MOVES = ("clone", "copy", "fill", "masked_fill", "where", "zero")
KINDS = {*_ARITHMETIC, *_EXACT, *_LOGICAL, *_MOVES}
BY_ROWS = {*formulas.BY_ROWS, "anynpu::add_rms_norm"} - {"anynpu::swiglu"}


def pointwise(launch: Launch) -> Iterator[Definition]:
    kind, out = launch.kind, launch.writes[0]
    given = launch.given
    term: Term | None
    if kind in _MOVES:
        term = _moved(kind, list(given.values()), out)
    elif kind in _LOGICAL:
        require(all(each.dtype == torch.bool for each in launch.reads), "it takes integers' bits")
        term = apply(
            _LOGICAL[kind], *(_exactly(each, torch.bool, out.sizes) for each in given.values())
        )
    else:
        operands = {name: each for name, each in given.items() if name not in _PARAMETERS}
        dtype = _common_dtype([each for each in operands.values() if each is not None])
        if kind in _ARITHMETIC and dtype not in FLOATS:
            is_closed = kind in _ON_INTEGERS and given.get("alpha", 1) == 1
            require(is_closed and dtype != torch.bool, f"it computes on {dtype}")
        for name, each in operands.items():
            if kind in _ARITHMETIC and dtype in FLOATS and not isinstance(each, View):
                given[name] = _exactly(each, torch.float32, out.sizes)
            elif each is not None:
                given[name] = _exactly(each, dtype, out.sizes)
        term = (_ARITHMETIC.get(kind) or _EXACT[kind])(*given.values())
        term = term and (term if kind in _EXACT else cast(term, dtype))
    require(term, "it has no formula for these arguments")
    assert term
    yield by_formula(out, term)


def _moved(kind: str, given: list[Any], out: View) -> Term:
    def moved(source: Any) -> Term:
        return _exactly(source, out.dtype, out.sizes)

    if kind in ("where", "masked_fill"):
        mask, chosen, other = given if kind == "where" else (*given[1:], given[0])
        return apply(Op.SELECT, _exactly(mask, torch.bool, out.sizes), moved(chosen), moved(other))
    return moved(0 if kind == "zero" else given[0 if kind == "clone" else 1])


def _term(view: View, sizes: Sizes) -> Term:
    return Term(view.broadcast_to(sizes))


def _exactly(given: Any, dtype: torch.dtype, sizes: Sizes) -> Term:
    if isinstance(given, View):
        return cast(_term(given, sizes), dtype)
    require(isinstance(given, int | float), "it has a tensor on the host, or a complex number")
    if dtype in FLOATS:
        return cast(Term(Literal(float(given))), dtype)
    limits = (
        range(2)
        if dtype == torch.bool
        else range(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)
    )
    require(isinstance(given, int) and given in limits, f"{given} is no number of {dtype}")
    return cast(Term(Literal(given)), dtype)


def _common_dtype(operands: list[Any]) -> torch.dtype:
    """Tensors with dimensions count most, then those with none, and numbers least."""
    views = [each for each in operands if isinstance(each, View)]
    numbers = [each for each in operands if not isinstance(each, View)]
    require(
        all(isinstance(each, int | float) for each in numbers),
        "it has a tensor on the host, or a complex number",
    )
    require(views, "it raises a number to the power of a tensor")
    ranked = [each.dtype for each in views if each.sizes]
    bare = [each.dtype for each in views if not each.sizes]
    dtype, lesser = (
        functools.reduce(torch.promote_types, each) for each in (ranked or bare, bare or ranked)
    )
    for other in (_blank(lesser), *(type(each)(1) for each in numbers)):
        dtype = torch.result_type(_blank(dtype, 1), other)
    is_default = dtype in FLOATS and not any(each.dtype in FLOATS for each in views)
    require(not is_default, "it promotes integers to the default dtype")
    return dtype


@functools.cache
def _blank(dtype: torch.dtype, *sizes: int) -> torch.Tensor:
    return torch.empty(sizes, dtype=dtype, device="meta")


def arange(launch: Launch) -> Iterator[Definition]:
    out, start, step = launch.writes[0], *map(launch.arguments.get, ("start", "step"), (0, 1))
    is_integral = isinstance(start, int) and isinstance(step, int)
    require(is_integral and max(abs(start), abs(step) * out.numel) < 2**23, "its steps may round")

    def compute(reader: Reader, at: Coordinates) -> int:
        builder = reader.builder
        steps = builder.add(form.Integer(builder.flatten(at, out.sizes)))
        scaled = builder.apply(Op.MUL, steps, builder.number(step))
        return builder.apply(Op.ADD, scaled, builder.number(start))

    yield Definition(out, [], compute)


def swiglu(launch: Launch) -> Iterator[Definition]:
    (whole,), (out,) = launch.reads, launch.writes
    halves = map(Term, whole.halves(launch.arguments["axis"] % len(whole.sizes)))
    yield by_formula(out, formulas.swiglu(*halves))


def reduction(launch: Launch) -> Iterator[Definition]:
    kind, x, (out, *statistics) = launch.kind, launch.reads[0], launch.writes
    given = list(launch.given.values())
    require(all(each.dtype in FLOATS for each in launch.reads + launch.writes), "it has integers")
    require(not any(map(torch.is_tensor, given)), "it has a tensor on the host")
    columns = formulas.reduced_columns(launch)
    require(columns, "the axes that it reduces are not the last")
    if kind == "anynpu::add_rms_norm":
        x, residual, gamma, epsilon = given
        total = statistics.pop()
        yield by_formula(total, Term(x) + _term(residual, x.sizes))
        kind, given = "anynpu::rms_norm", [total, gamma, 0.0, epsilon]
    terms = [_term(each, x.sizes) if isinstance(each, View) else each for each in given]
    term = formulas.BY_ROWS[kind](columns, *terms)
    assert term
    yield by_rows(out, term, x.sizes, columns)
    if statistics:
        own = formulas.statistics(kind, columns, terms[0], given[-1])
        for view, term in zip(statistics, own, strict=True):
            yield replace(by_rows(view, term, x.sizes, columns), is_statistic=True)


def quantize_rows(launch: Launch) -> Iterator[Definition]:
    x, smooth, groups, largest = launch.arguments.values()
    require(groups is None, "it smooths by groups")
    out, scale = launch.writes
    numbers = Term(x) * _term(smooth, x.sizes) if smooth else Term(x)
    unit = apply(Op.ROW_MAX, apply(Op.ABS, numbers)) / largest
    quotient = numbers / apply(Op.SELECT, apply(Op.EQUAL, unit, 0), 1, unit)
    rounded = apply(Op.MIN, apply(Op.MAX, apply(Op.ROUND, quotient), -128), 127)
    yield by_rows(out, rounded, x.sizes, x.sizes[-1])
    yield replace(by_rows(scale, unit, x.sizes, x.sizes[-1]), is_statistic=True)


def rotation(launch: Launch) -> Iterator[Definition]:
    x, cos, sin, adjacent_in, adjacent_out, transposed = launch.arguments.values()
    require(not transposed, "it is a backward pass")
    (out,) = launch.writes
    cos, sin, half = cos.broadcast_to(x.sizes), sin.broadcast_to(x.sizes), x.sizes[-1] // 2

    def compute(reader: Reader, at: Coordinates) -> int:
        builder = reader.builder
        side, pair = (
            builder.divide(at[-1], 2)[::-1] if adjacent_out else builder.divide(at[-1], half)
        )
        step, apart = (2, 1) if adjacent_in else (1, half)
        a, b = (reader.read(x, (*at[:-1], builder.combine([(pair, step)], n))) for n in (0, apart))
        is_first = builder.apply(Op.LESS, builder.add(form.Integer(side)), builder.number(1))
        own = builder.apply(Op.SELECT, is_first, a, b)
        other = builder.apply(Op.SELECT, is_first, builder.apply(Op.NEG, b), a)
        own = builder.apply(Op.MUL, own, reader.read(cos, at))
        return builder.apply(Op.ADD, own, builder.apply(Op.MUL, other, reader.read(sin, at)))

    yield Definition(out, [x, cos, sin], compute)


def outer_product(launch: Launch) -> Iterator[Definition]:
    """A matrix product with nothing to sum, such as of positions and frequencies."""
    (out,) = launch.writes
    is_outer = launch.arguments["self"].sizes[-1] == 1 and out.dtype in FLOATS
    require(is_outer, "it is a batch of matrix products")
    left, right = (_term(each, out.sizes) for each in launch.reads)
    yield by_formula(out, left * right + 0.0)
