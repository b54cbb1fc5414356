"""Launches as formulas on the rows of a matrix, of which a GEMM's expressions are made."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from anynpu.fusion import form
from anynpu.fusion.form import Op
from anynpu.fusion.views import View
from anynpu.fusion.work import Launch
from anynpu.ops.activation.api import FAST_GELU_SLOPE


def _operator(op: Op, is_reflected: bool = False) -> Callable[["Term", "Term | float"], "Term"]:
    return lambda own, other: apply(op, other, own) if is_reflected else apply(op, own, other)


@dataclass(frozen=True, eq=False)
class Term:
    """A tree, whose leaves are numbers and views. A dtype casts its operand."""

    source: Op | torch.dtype | View | form.Literal | form.Accumulator
    operands: tuple["Term", ...] = ()

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, is_reflected=True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, is_reflected=True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, is_reflected=True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, is_reflected=True)

    def reads(self) -> Iterator[View]:
        if isinstance(self.source, View):
            yield self.source
        for operand in self.operands:
            yield from operand.reads()


@dataclass(frozen=True, eq=False)
class Statement:
    launch: Launch
    result: View  # its first, as a matrix
    term: Term


def apply(op: Op, *operands: Term | float) -> Term:
    terms = (
        each if isinstance(each, Term) else Term(form.Literal(float(each))) for each in operands
    )
    return Term(op, tuple(terms))


def _scaled(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else alpha * x


def _gated(x: Term, gate: Term) -> Term:
    return x * apply(Op.SIGMOID, gate)


def swiglu(gate: Term, up: Term) -> Term:
    return _gated(gate, gate) * up


def _gelu(x: Term, approximate: str) -> Term:
    if approximate == "tanh":
        return _gated(x, math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    return 0.5 * x * (1 + apply(Op.ERF, x * math.sqrt(0.5)))


def _mean(x: Term, columns: int) -> Term:
    return apply(Op.ROW_SUM, x) / columns


def _inverse_rms(x: Term, columns: int, eps: float | None) -> Term:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return apply(Op.RSQRT, _mean(x * x, columns) + eps)


def _normalized(x: Term, columns: int, eps: float | None, weight: Any, bias: Any = None) -> Term:
    x = x * _inverse_rms(x, columns, eps)
    x = x * weight if weight else x
    return x + bias if bias else x


# They take a launch's arguments, with a term for each tensor, and may answer None.
Formulas = dict[str, Callable[..., Term | None]]
POINTWISE: Formulas = {
    "add": lambda x, other, alpha: x + _scaled(other, alpha),
    "anynpu::fast_gelu": lambda x: _gated(x, FAST_GELU_SLOPE * x),
    "clone": lambda x, memory_format: x,
    "copy": lambda _, source, *rest: source,
    "div": lambda x, other, rounding_mode=None: None if rounding_mode else x / other,
    "exp": lambda x: apply(Op.EXP, x),
    "gelu": _gelu,
    "mul": lambda x, other: x * other,
    "neg": lambda x: apply(Op.NEG, x),
    "pow": lambda x, power: x * x if power == 2 else x * x * x if power == 3 else None,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: apply(Op.RELU, x),
    "rsqrt": lambda x: apply(Op.RSQRT, x),
    "sigmoid": lambda x: apply(Op.SIGMOID, x),
    "silu": lambda x: _gated(x, x),
    "sqrt": lambda x: apply(Op.SQRT, x),
    "sub": lambda x, other, alpha: x - _scaled(other, alpha),
    "tanh": lambda x: apply(Op.TANH, x),
}
# These need whole rows, and take the number of columns first.
BY_ROWS: Formulas = {
    "_fused_rms_norm": lambda n, x, _, weight, eps: _normalized(x, n, eps, weight),
    "anynpu::rms_norm": lambda n, x, gamma, shift, eps: _normalized(x, n, eps, gamma + shift),
    "anynpu::swiglu": lambda n, gate, up: swiglu(gate, up),
    "mean": lambda n, x, *_: _mean(x, n),
    "native_layer_norm": lambda n, x, _, weight, bias, eps: _normalized(
        x - _mean(x, n), n, eps, weight, bias
    ),
    "sum": lambda n, x, *_: apply(Op.ROW_SUM, x),
}


def statistics(kind: str, columns: int, x: Term, eps: float | None) -> list[Term]:
    """A norm's results past the first."""
    if kind != "native_layer_norm":
        return [_inverse_rms(x, columns, eps)]
    mean = _mean(x, columns)
    return [mean, _inverse_rms(x - mean, columns, eps)]


def statement_of(launch: Launch, rows: int, columns: int) -> Statement | None:
    """None unless the launch has a formula, and its tensors broadcast to (rows, columns)."""
    kind, views = launch.kind, launch.reads + launch.writes
    if kind not in POINTWISE and not (kind in BY_ROWS and _takes_rows(launch, rows, columns)):
        return None
    given = list(launch.given.values())
    is_float32 = (
        all(view.dtype in form.FLOATS and view.numel for view in views)
        and not any(map(torch.is_tensor, given))
        and all(abs(each) < 1e38 for each in given if isinstance(each, float))
    )
    if not is_float32 or not launch.writes or launch.writes[0].repeats_elements():
        return None
    out = launch.writes[0]
    if kind == "anynpu::swiglu":
        given = given[0].halves(launch.arguments["axis"] % len(given[0].sizes))
    # Operands are broadcast to the result, unless that is a sum.
    space = given[0] if kind in ("mean", "sum") else out
    matrices: dict[View, Any] = {
        each: _as_matrix(each.broadcast_to(space.sizes), rows, columns)
        for each in given
        if isinstance(each, View)
    }
    result = _as_matrix(out if space is out else out.unsqueeze(len(out.sizes)), rows, columns)
    if not result or not all(matrices.values()):
        return None
    terms = [Term(matrices[each]) if isinstance(each, View) else each for each in given]
    term = POINTWISE[kind](*terms) if kind in POINTWISE else BY_ROWS[kind](columns, *terms)
    return Statement(launch, result, term) if term else None


def _takes_rows(launch: Launch, rows: int, columns: int) -> bool:
    columns *= 2 if launch.kind == "anynpu::swiglu" else 1
    return reduced_columns(launch) == columns and launch.reads[0].numel == rows * columns


def reduced_columns(launch: Launch) -> int:
    """The elements of the axes that it reduces or halves. 0 unless those axes are the last."""
    given, sizes = launch.arguments, launch.reads[0].sizes
    if launch.kind == "anynpu::swiglu":
        axes: Sequence[int] = [given["axis"]]
    elif launch.kind in ("mean", "sum"):
        axes = given.get("dim") or range(len(sizes))
        if given.get("dtype") not in (None, torch.float32):  # it would round what it reads
            return 0
    else:
        axes = range(-len(given.get("normalized_shape") or given["gamma"].sizes), 0)
    taken = [each for axis, each in enumerate(sizes) if {axis, axis - len(sizes)} & set(axes)]
    first = min((axis % len(sizes) for axis in axes), default=0) if sizes else 0
    return math.prod(taken) if math.prod(sizes[first:]) == math.prod(taken) else 0


def _as_matrix(view: View, rows: int, columns: int) -> View | None:
    """It may also have one element for all, for each row or for each column."""
    shapes = [(rows, columns), (1, 1), (1, columns), (rows, 1)]
    for shape in shapes[::-1] if view.sizes[-1:] == (1,) else shapes:
        if math.prod(shape) == view.numel and (matrix := view.as_matrix(*shape)):
            return matrix.broadcast_to((rows, columns)).as_matrix(rows, columns)
    return None


class Builder:
    """Makes the buffers and expressions of one node."""

    def __init__(self, is_constant: Callable[[View], bool]) -> None:
        self.views: list[View] = []  # the kernel's tensors
        self._is_constant = is_constant

    def buffer(self, view: View) -> form.Buffer:
        self.views.append(view)
        return form.Buffer(len(self.views) - 1, view.layout, self._is_constant(view))

    def expression(self, statements: Sequence[Statement], result: View) -> form.Expression:
        """What `result` holds after the statements."""
        values: list[form.Value] = []
        positions: dict[Term | View, int] = {}

        def add(value: form.Value) -> int:
            values.append(value)
            return len(values) - 1

        def position_of(term: Term) -> int:
            source = term.source
            key = source if isinstance(source, View) else term
            if key not in positions:
                value: form.Value
                if isinstance(source, Op):
                    value = form.Apply(source, tuple(map(position_of, term.operands)))
                else:
                    assert not isinstance(source, torch.dtype)
                    value = form.Load(self.buffer(source)) if isinstance(source, View) else source
                positions[key] = add(value)
            return positions[key]

        for each in statements:
            exact, dtype = position_of(each.term), each.result.dtype
            is_exact = dtype == torch.float32
            positions[each.result] = exact if is_exact else add(form.Round(exact, dtype))
        position = position_of(Term(result))
        return form.Expression((result.sizes[0], result.sizes[1]), tuple(values), position)
