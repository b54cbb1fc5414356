"""Writes a body in CUDA C++. A thread has `turns` spots `at[r]`, each with elements `e`."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass

import torch

from anynpu.engines.cuda.nvrtc import TYPES
from anynpu.fusion.form import Apply, Literal, Op
from anynpu.fusion.resident import form
from anynpu.fusion.resident.form import Axis, Index

_SPELLINGS = {
    Op.ADD: "{} + {}",
    Op.SUB: "{} - {}",
    Op.MUL: "{} * {}",
    Op.DIV: "{} / {}",
    Op.NEG: "-{}",
    Op.EXP: "expf({})",
    Op.ERF: "erff({})",
    Op.TANH: "tanhf({})",
    Op.SIGMOID: "1 / (1 + expf(-{}))",
    Op.SQRT: "sqrtf({})",
    Op.RSQRT: "rsqrtf({})",
    Op.RELU: "larger({}, 0.0f)",
    Op.MAX: "larger({}, {})",
    Op.MIN: "smaller({}, {})",
    Op.ABS: "magnitude({})",
    Op.COS: "cosf({})",
    Op.SIN: "sinf({})",
    Op.ROUND: "rintf({})",
    Op.EQUAL: "{} == {}",
    Op.LESS: "{} < {}",
    Op.NOT: "!{}",
    Op.AND: "{} && {}",
    Op.OR: "{} || {}",
    Op.SELECT: "{} ? {} : {}",
}
# In C++ only unsigned integers wrap around.
_ON_INTEGERS = _SPELLINGS | {
    Op.ADD: "i64(u64({}) + u64({}))",
    Op.SUB: "i64(u64({}) - u64({}))",
    Op.MUL: "i64(u64({}) * u64({}))",
    Op.NEG: "i64(-u64({}))",
    Op.ABS: "{0} < 0 ? i64(-u64({0})) : {0}",
}
_CONDITIONS = (Op.EQUAL, Op.LESS, Op.NOT, Op.AND, Op.OR)
# The start, a step, and the function of `Team`.
_REDUCTIONS = {
    Op.ROW_SUM: ("0", "{} + {}", "sum"),
    Op.ROW_MAX: ("-INFINITE", "larger({}, {})", "largest"),
}
_COORDINATES = {Axis.ROW: "at[r].row", Axis.VECTOR: "at[r].vector", Axis.ELEMENT: "e"}


def spell_float(number: float) -> str:
    with_range = torch.tensor(number, dtype=torch.float32, device="cpu").item()
    if math.isfinite(with_range):
        return f"({with_range!r}f)"
    return f"__int_as_float({struct.unpack('i', struct.pack('f', with_range))[0]})"


@dataclass(frozen=True)
class _Spelled:
    text: str
    type: str
    varies: bool = False  # within a vector


class Writer:
    """`fault` spells the slot for a message. A product's sums are held as `sum_type`.

    `pitch` is the bytes between a prologue's rows.
    """

    def __init__(
        self,
        body: form.Body,
        turns: int,
        fault: Callable[[str], str],
        sum_type: str = "float",
        pitch: int = 0,
    ) -> None:
        self._body, self._turns, self._fault, self._sum_type = body, turns, fault, sum_type
        self._statistic = f"block.statistic(at[r].row, {pitch})"
        self._spelled: dict[int, _Spelled] = {}
        self._lines: list[str] = []

    def pointers(self) -> list[str]:
        types = (TYPES[each.dtype] for each in self._body.operands)
        return [
            f"auto* p{at} = block.global<{name}>(operands[{at}]);" for at, name in enumerate(types)
        ]

    def loads(self) -> list[str]:
        """Those that need no other thread, so that they are all under way before it waits."""
        waits: set[int] = set()
        follow_data: set[int] = set()  # their indices are loaded too, so they come last
        ready = []
        for position, value in enumerate(self._body.values):
            if isinstance(value, form.Checked) or follow_data.intersection(_inputs(value)):
                follow_data.add(position)
            is_reduced = isinstance(value, Apply) and value.op in _REDUCTIONS
            if is_reduced or isinstance(value, form.Sum) or waits.intersection(_inputs(value)):
                waits.add(position)
            elif isinstance(value, form.Load):
                ready.append(position)
        for position in sorted(ready, key=follow_data.__contains__):
            self._spell(position)
        return self._take_lines()

    def store(
        self, to: str, target: form.Operand, index: Index, condition: int | None
    ) -> list[str]:
        for position, each in enumerate(self._body.values):
            if isinstance(each, form.Checked):  # also one that an expanded table has no use for
                self._spell(position)
        width, name = self._body.width, TYPES[target.dtype]
        value = self._as_stored(self._body.result, target.dtype)
        guards = [] if condition is None else [self._spell(condition)]
        guard = " && ".join(["at[r].is_own", *(each.text for each in guards)])
        if (start := self._vector_start(target, index)) and not any(x.varies for x in guards):
            vector = f"Vector<{name}, {width}>"
            self._lines += [
                f"EACH(r, {self._turns}) {{",
                f"  {vector} result;",
                f"  EACH(e, {width}) result.set(e, {value});",
                f"  if ({guard}) *reinterpret_cast<{vector}*>({to} + {start}) = result;",
                "}",
            ]
        else:
            place = self._index(index).text
            self._lines.append(f"{self._loops(True)} if ({guard}) {to}[{place}] = {value};")
        return self._take_lines()

    def store_statistic(self, position: int) -> list[str]:
        value = self._spell(position).text
        line = f"EACH(r, 1) if (at[r].is_own && !at[r].vector) {self._statistic} = {value};"
        return [*self._take_lines(), line]

    def _as_stored(self, position: int, dtype: torch.dtype) -> str:
        """What is only moved keeps its bits, which a conversion would not do for a NaN."""
        match self._body.values[position]:
            case form.Cast(operand, own) if own == dtype:
                return self._as_stored(operand, dtype)
            case form.Load(operand) if self._body.operands[operand].dtype == dtype:
                return self._spell(position).text.removeprefix("widen")
            case Apply(Op.SELECT, (condition, *choices)):
                first, second = (self._as_stored(each, dtype) for each in choices)
                return f"({self._spell(condition).text} ? {first} : {second})"
        return f"as<{TYPES[dtype]}>({self._spell(position).text})"

    def _take_lines(self) -> list[str]:
        lines, self._lines = self._lines, []
        return lines

    def _loops(self, varies: bool) -> str:
        return f"EACH(r, {self._turns})" + (f" EACH(e, {self._body.width})" if varies else "")

    def _spell(self, position: int) -> _Spelled:
        if position not in self._spelled:
            self._spelled[position] = self._new(f"v{position}", self._body.values[position])
        return self._spelled[position]

    def _define(self, name: str, text: str, type_name: str, varies: bool) -> _Spelled:
        own = f"{name}[r][e]" if varies else f"{name}[r]"
        sizes = f"[{self._turns}]" + (f"[{self._body.width}]" if varies else "")
        self._lines.append(f"{type_name} {name}{sizes}; {self._loops(varies)} {own} = {text};")
        return _Spelled(own, type_name, varies)

    def _new(self, name: str, value: form.Value) -> _Spelled:
        match value:
            case form.Coordinate(axis):
                return _Spelled(_COORDINATES[axis], "u32", axis is Axis.ELEMENT)
            case form.Quotient(index, divisor) | form.Remainder(index, divisor):
                inner, sign = self._index(index), "/" if isinstance(value, form.Quotient) else "%"
                return self._define(
                    name, f"({inner.text}) {sign} {divisor}", inner.type, inner.varies
                )
            case form.Checked(operand, limit, wraps, message):
                given = self._spell(operand)
                text = (
                    f"checked({given.text}, {limit}, {str(wraps).lower()}, {self._fault(message)})"
                )
                return self._define(name, text, "u64", given.varies)
            case form.Integer(index):
                inner = self._index(index)
                return _Spelled(f"i64({inner.text})", "i64", inner.varies)
            case Literal(number):
                return _Spelled(spell_float(number), "float")
            case form.Load(operand, index):
                return self._load(name, operand, index)
            case form.Cast(operand, dtype):
                given = self._spell(operand)
                if given.type == TYPES[dtype]:
                    return given
                text = f"widen(as<{TYPES[dtype]}>({given.text}))"
                return self._define(name, text, _held_as(dtype), given.varies)
            case form.Sum(weights):
                text = f"Own::sum(block, {weights}, at[r], first)"
                return self._define(name, text, self._sum_type, False)
            case form.Statistic():
                return self._define(name, self._statistic, "float", False)
        operands = list(map(self._spell, value.operands))
        if value.op in _REDUCTIONS:
            start, step, across = _REDUCTIONS[value.op]
            combined = step.format(name, operands[0].text)
            self._lines += [
                f"float {name} = {start};",
                f"{self._loops(True)} if (at[r].is_own) {name} = {combined};",
                f"{name} = Own::{across}(block, {name});",
            ]
            return _Spelled(name, "float")
        type_name = "bool" if value.op in _CONDITIONS else operands[-1].type
        spellings = _ON_INTEGERS if type_name == "i64" else _SPELLINGS
        text = spellings[value.op].format(*(each.text for each in operands))
        return self._define(name, text, type_name, any(each.varies for each in operands))

    def _load(self, name: str, position: int, index: Index) -> _Spelled:
        operand = self._body.operands[position]
        stored, held = TYPES[operand.dtype], _held_as(operand.dtype)
        if start := self._vector_start(operand, index):
            vector = f"Vector<{stored}, {self._body.width}>"
            text = f"*reinterpret_cast<const {vector}*>(p{position} + {start})"
            return _Spelled(
                f"widen({self._define(name, text, vector, False).text}.get(e))", held, True
            )
        place = self._index(index)
        loaded = self._define(name, f"p{position}[{place.text}]", stored, place.varies)
        return _Spelled(f"widen({loaded.text})", held, place.varies)

    def _vector_start(self, operand: form.Operand, index: Index) -> str | None:
        """None unless the elements of a vector lie side by side, and aligned."""
        width = self._body.width
        varying = [each for each in index.terms if self._spell(each[0]).varies]
        rest = Index(index.constant, tuple(each for each in index.terms if each not in varying))
        is_vector = (
            [(self._spell(at).text, factor) for at, factor in varying] == [("e", 1)]
            and not any(each % width for each in (rest.constant, *(f for _, f in rest.terms)))
            and operand.is_aligned
            and width * operand.dtype.itemsize >= 4
        )
        return f"({self._index(rest).text})" if is_vector else None

    def _index(self, index: Index) -> _Spelled:
        """Rows and vectors are few, so only a large factor needs 64 bits."""
        parts = [(self._spell(position), factor) for position, factor in index.terms]
        most = self._body.rows * self._body.columns
        is_long = abs(index.constant) + most * sum(factor for _, factor in parts) >= 2**31
        is_long = is_long or any(each.type == "u64" for each, _ in parts)
        suffix = "ull" if is_long else ""
        texts = [
            each.text if factor == 1 else f"{each.text} * {factor}{suffix}"
            for each, factor in parts
        ]
        if index.constant or not texts:
            texts.append(f"{index.constant % 2**64 if is_long else index.constant}{suffix}")
        return _Spelled(
            " + ".join(texts), "u64" if is_long else "u32", any(x.varies for x, _ in parts)
        )


def _held_as(dtype: torch.dtype) -> str:
    return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "i64"


def _inputs(value: form.Value) -> list[int]:
    match value:
        case Apply(_, operands):
            return list(operands)
        case form.Cast() | form.Checked():
            return [value.operand]
        case form.Quotient() | form.Remainder() | form.Integer() | form.Load():
            return [position for position, _ in value.index.terms]
    return []
