"""Products of a few rows with a matrix of weights, which take as long as reading the weights."""

from dataclasses import dataclass

import torch

from anynpu.fusion.views import Layout, View
from anynpu.fusion.work import Fused, Launch

_OWN_KERNEL = "a matrix product is a kernel of its own"


@dataclass(frozen=True)
class ProductRecipe:
    """Its tensors are the weights, `inputs`, `addends` and `out`.

    With no formulas, the input is (rows, K), an addend is a bias (N,), and `out` is (rows, N).
    Otherwise there is one row, and those are all vectors. See vectors.py.
    """

    rows: int
    weights: Layout  # (N, K), with each row contiguous
    inputs: tuple[Layout, ...]
    addends: tuple[Layout, ...]
    out: Layout
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Product:
    launch: Launch
    x: View
    weights: View
    bias: View | None
    out: View

    def fused(self) -> Fused:
        addends = [self.bias] if self.bias else []
        return Fused(
            stream=self.launch.stream,
            reads=[self.weights, self.x, *addends],
            writes=[self.out],
            members=[self.launch],
            recipe=self.recipe(),
            ending=_OWN_KERNEL,
        )

    def recipe(self) -> ProductRecipe:
        addends = (self.bias.layout,) if self.bias else ()
        return ProductRecipe(
            self.x.sizes[0], self.weights.layout, (self.x.layout,), addends, self.out.layout
        )


def product_of(launch: Launch) -> Product | None:
    """None unless the launch is what `torch.nn.Linear` computes."""
    bias: View | None
    match launch.kind, launch.arguments:
        case "mm", {"self": View() as x, "mat2": View() as matrix}:
            weights, bias = _transposed(matrix), None
        case "addmm", {"self": View() as bias, "mat1": x, "mat2": matrix, "beta": 1, "alpha": 1}:
            weights = _transposed(matrix)
        case "mkldnn::_linear_pointwise", {"X": x, "W": weights, "B": bias, "attr": "none"}:
            pass
        case _:
            return None
    (out,) = launch.writes
    if not all(each.numel for each in launch.reads) or any(map(out.overlaps, launch.reads)):
        return None
    if len({each.dtype for each in [out, *launch.reads]}) > 1 or weights.strides[1] != 1:
        return None
    if bias:
        is_row = bias.sizes[-1:] == weights.sizes[:1] == (bias.numel,)
        bias = bias.as_vector() if is_row else None
        if not bias or bias.strides != (1,):
            return None
    rows, results = _as_rows(x), _as_rows(out)
    return Product(launch, rows, weights, bias, results) if rows and results else None


def _transposed(matrix: View) -> View:
    return matrix.shaped(matrix.sizes[::-1], matrix.strides[::-1])


def _as_rows(view: View) -> View | None:
    """None unless its rows are contiguous and evenly spaced."""
    try:
        meta = view.layout.empty(torch.device("meta")).view(-1, view.sizes[-1])
    except RuntimeError:
        return None
    return view.shaped(tuple(meta.shape), meta.stride()) if meta.stride(1) == 1 else None
