"""Definitions of the matrix products whose weights a resident kernel can stream."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from anynpu.fusion.form import FLOATS, Accumulator
from anynpu.fusion.passes.formulas import Term
from anynpu.fusion.passes.gemm import product_of
from anynpu.fusion.resident import form, pointwise
from anynpu.fusion.resident.definitions import (
    Definition,
    Projection,
    by_formula,
    cast,
    evaluate,
    has_vectors,
    require,
    scratch,
)
from anynpu.fusion.views import View
from anynpu.fusion.work import Launch

# Each block reads all of a product's rows. Past this size, and if that is more than it reads of the
# weights, blocks take parts of the depth instead, and more columns.
_LARGEST_ROWS = 192 * 1024
_PARTS = 4


def linear(launch: Launch, processors: int) -> Iterator[Definition]:
    if launch.kind == "mm" and launch.arguments["self"].sizes[1] == 1:
        return pointwise.outer_product(launch)
    found = product_of(launch)
    require(found, "it is not the product of a Linear layer")
    assert found
    require(found.out.dtype != torch.float32, "tensor cores would round its float32")

    def finish(sums: Term) -> Term:
        return sums + Term(found.bias) if found.bias else sums

    return _product(found.out, found.x, found.weights, finish, processors)


def integer_product(launch: Launch, processors: int) -> Iterator[Definition]:
    x, weight, bias, scale, row_scale, offset, activation, _ = launch.arguments.values()
    (out,) = launch.writes
    require(x.dtype == weight.dtype == torch.int8, "its matrices are not int8")
    require(not activation and out.dtype in FLOATS, "it has an activation, or gives integers")
    is_summed = bias is not None and bias.dtype not in FLOATS

    def spread(vector: View) -> Term:
        return Term(vector.broadcast_to(out.sizes))

    def finish(sums: Term) -> Term:
        term = cast(sums + spread(bias) if is_summed else sums, torch.float32)
        for factor in filter(None, (scale, row_scale and row_scale.unsqueeze(1))):
            term *= spread(factor)
        for addend in filter(None, (offset, None if is_summed else bias)):
            term += spread(addend)
        return term

    return _product(out, x, weight.along(1, 0), finish, processors)


def _product(
    out: View, x: View, weights: View, finish: Callable[[Term], Term], processors: int
) -> Iterator[Definition]:
    (rows, depth), size = x.sizes, x.dtype.itemsize
    is_deep = rows * depth * size > _LARGEST_ROWS and rows * processors >= out.sizes[1]
    if not is_deep or depth * size % (_PARTS * form.ALIGNMENT):
        yield _projection(out, x, weights, finish(Term(Accumulator())))
        return
    length, dtype = depth // _PARTS, torch.float32 if x.dtype in FLOATS else torch.int32
    parts = [scratch(dtype, out.sizes) for _ in range(_PARTS)]
    for first, part in zip(range(0, depth, length), parts, strict=True):
        own_x, own_weights = (each.narrow(1, first, length) for each in (x, weights))
        yield replace(_projection(part, own_x, own_weights, Term(Accumulator())), is_stored=True)
    yield by_formula(out, finish(functools.reduce(Term.__add__, map(Term, parts))))


def _projection(out: View, x: View, weights: View, term: Term) -> Projection:
    require(x.sizes[0] <= form.MOST_ROWS, f"it has more than {form.MOST_ROWS} rows")
    require(not weights.transient, "its weights are computed in the graph")
    require(
        has_vectors(weights, weights.strides[:1]) and weights.strides[0] < 2**30,
        f"the rows of its weights are not dense, at multiples of {form.ALIGNMENT} bytes",
    )
    require(
        has_vectors(x, x.strides[: x.sizes[0] > 1]),
        f"its rows are not dense, at multiples of {form.ALIGNMENT} bytes",
    )
    return Projection(
        out,
        list(term.reads()),
        lambda reader, at: evaluate(reader, term, at),
        x=x,
        weights=weights,
    )
