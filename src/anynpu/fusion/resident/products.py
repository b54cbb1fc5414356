"""Definitions of the matrix products whose weights a resident kernel can stream."""

from collections.abc import Iterator

import torch

from anynpu.fusion.form import FLOATS, Accumulator
from anynpu.fusion.passes.formulas import Term
from anynpu.fusion.passes.gemm import product_of
from anynpu.fusion.resident import form, pointwise
from anynpu.fusion.resident.definitions import (
    Definition,
    Projection,
    cast,
    evaluate,
    has_vectors,
    require,
)
from anynpu.fusion.views import View
from anynpu.fusion.work import Launch


def linear(launch: Launch) -> Iterator[Definition]:
    if launch.kind == "mm" and launch.arguments["self"].sizes[1] == 1:
        yield from pointwise.outer_product(launch)
        return
    found = product_of(launch)
    require(found, "it is not the product of a Linear layer")
    assert found
    require(found.out.dtype != torch.float32, "tensor cores would round its float32")
    sums = Term(Accumulator())
    yield _projection(found.out, found.x, found.weights, sums + Term(found.bias) if found.bias else sums)


def integer_product(launch: Launch) -> Iterator[Definition]:
    x, weight, bias, scale, row_scale, offset, activation, _ = launch.arguments.values()
    (out,) = launch.writes
    require(x.dtype == weight.dtype == torch.int8, "its matrices are not int8")
    require(not activation and out.dtype in FLOATS, "it has an activation, or gives integers")

    def spread(vector: View) -> Term:
        return Term(vector.broadcast_to(out.sizes))

    term = Term(Accumulator())
    if bias and bias.dtype not in FLOATS:
        term, bias = term + spread(bias), None
    term = cast(term, torch.float32)
    term = term * spread(scale) if scale else term
    if row_scale:
        term *= spread(row_scale.unsqueeze(1))
    for addend in filter(None, (offset, bias)):
        term += spread(addend)
    yield _projection(out, x, weight.along(1, 0), term)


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
