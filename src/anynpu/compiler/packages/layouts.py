"""Writes the C++ function that gives a model's sizes and strides from those of its inputs."""

from collections.abc import Sequence
from typing import Any

import sympy
from torch._inductor import config
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.graph import GraphLowering


class Layouts:
    """`inputs` and `outputs` are Inductor's nodes, each of them a tensor."""

    def __init__(self, graph: GraphLowering, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._sizevars = graph.sizevars
        self._inputs = [number for each in inputs for number in self._numbers(each)]
        self._outputs = [number for each in outputs for number in self._numbers(each)]
        self._bound: set[sympy.Symbol] = set()
        self._lines: list[str] = []

        sizes: dict[int, str] = {}
        start = 0
        for index, each in enumerate(inputs):
            dims = len(each.get_size())
            sizes |= {start + dim: f"Dimension {dim} of input {index}" for dim in range(dims)}
            start += 2 * dims
        # An input may come with other strides, so a stride is the last place to read a symbol.
        positions = range(len(self._inputs))
        for at in sorted(positions, key=lambda i: (i not in sizes, not self._inputs[i].is_Symbol)):
            self._bind(at)
        for at, title in sizes.items():
            self._check_range(at, title)

    @property
    def predicts_outputs(self) -> bool:
        return all(map(self._is_known, self._outputs))

    def source(self) -> str:
        numbers = [
            cexpr(number) if self._is_known(number) else f"given[{at}]"
            for at, number in enumerate(self._inputs)
        ]
        numbers += map(cexpr, self._outputs) if self.predicts_outputs else ()
        lines = [*self._lines, *(f"*expected++ = {number};" for number in numbers)]
        body = "".join(f"  {line}\n" for line in [*lines, "return nullptr;"])
        return f"const char* layouts(const int64_t* given, int64_t* expected) {{\n{body}}}"

    def _numbers(self, tensor: Any) -> list[sympy.Expr]:
        numbers = map(sympy.sympify, (*tensor.get_size(), *tensor.get_stride()))
        plain = map(self._sizevars.remove_precomputed_replacements, numbers)
        return list(map(self._sizevars.simplify, plain))

    def _is_known(self, number: sympy.Expr) -> bool:
        return number.free_symbols <= self._bound

    def _bind(self, at: int) -> None:
        """Export's derived dimensions are linear, such as `2 * batch + 1`."""
        number = self._inputs[at]
        if len(unknown := number.free_symbols - self._bound) != 1:
            return
        symbol = unknown.pop()
        factor = number.coeff(symbol)
        rest = sympy.expand(number - factor * symbol)
        if factor.is_Integer and self._is_known(rest):
            value = f"given[{at}]"
            if number != symbol:
                value = f"({value} - ({cexpr(rest)})) / {factor}"
            self._lines.append(f"const int64_t {symbol} = {value};")
            self._bound.add(symbol)

    def _check_range(self, at: int, title: str) -> None:
        if self._inputs[at].is_Integer:
            return
        bounds = self._sizevars.shape_env.bound_sympy(self._inputs[at])
        rules = [(">", "most", bounds.upper)]
        # Tracing assumes 2 or more of every size, and the code is right for less all the same.
        least = self._inputs[at].xreplace(dict.fromkeys(self._inputs[at].free_symbols, 2))
        if config.aot_inductor.check_lowerbound and bounds.lower > least:
            rules.append(("<", "least", bounds.lower))
        for breach, word, bound in rules:
            if bound.is_Integer and bound < 2**62:
                message = f"{title} of the package must be at {word} {bound}"
                self._lines.append(f'if (given[{at}] {breach} {bound}) return "{message}";')
