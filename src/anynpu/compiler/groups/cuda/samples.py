"""Arguments with which a kernel can be timed in each group, before it has seen any tensor."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import bound_sympy

from anynpu.compiler.groups.cuda.description import Sample
from anynpu.compiler.groups.features import Feature

_ALIGNMENT = 256


class Tensor(NamedTuple):
    dtype: torch.dtype
    span: sympy.Expr


def upper_bound(size: sympy.Expr) -> int | None:
    upper = bound_sympy(size, V.graph.sizevars.shape_env.var_to_range).upper
    return int(upper) if isinstance(upper, sympy.Integer) else None


def least_value(size: sympy.Expr) -> int:
    """Sizes of 1 are traced as if they were larger, but a package may be given them."""
    return max(1, int(_evaluate(size, {symbol.name: 1 for symbol in size.free_symbols})))


def bytes_of(dtype: str, span: int) -> int:
    return -(-getattr(torch, dtype).itemsize * span // _ALIGNMENT) * _ALIGNMENT


def total_bytes(sample: Sample) -> int:
    return sum(bytes_of(*each) for each in sample if isinstance(each, list))


class Sampler:
    """A kernel stays within its tensors only at sizes that pass the guards, so samples do."""

    def __init__(self, arguments: Sequence[Tensor | sympy.Expr], most_bytes: int) -> None:
        environment = V.graph.sizevars.shape_env
        self._arguments, self._most_bytes = arguments, most_bytes
        self._ranges = environment.var_to_range
        self._hints = {
            symbol.name: int(hint) if hint.is_integer else float(hint)
            for symbol, hint in environment.backed_var_to_val.items()
            if hint.is_number
        }
        sizes = [each.span if isinstance(each, Tensor) else each for each in arguments]
        self._symbols = set().union(*(size.free_symbols for size in sizes))
        guards = [guard.expr for guard in environment.guards]
        guards += [
            each.expr for all in environment.deferred_runtime_asserts.values() for each in all
        ]
        guards = [environment.replace(guard) for guard in guards]
        self._guards = [
            guard
            for guard in guards
            if guard.free_symbols & self._symbols and self._has_hints(guard.free_symbols)
        ]

    @property
    def depends_on_data(self) -> bool:
        return not self._has_hints(self._symbols)

    def sample(self, wanted: Sequence[tuple[Feature, int, sympy.Expr]]) -> Sample | None:
        """Takes a bucket for each feature, with the feature's expression."""
        chosen: dict[str, int] = {}
        # The reduced axis is often a factor of the outer one, so it chooses first.
        for feature, bucket, size in reversed(wanted):
            free = [symbol for symbol in size.free_symbols if symbol.name not in chosen]
            value_at = functools.partial(self._value_at, size, free, chosen)
            chosen |= self._all_at(free, feature.representative(bucket, value_at) or 1)
            low, high = feature.limits(bucket)
            if (value := _evaluate(size, chosen)) <= low or value > (high or value):
                return None
        values = self._hints | chosen
        if not all(_evaluate(guard, values) for guard in self._guards):
            return None
        sample = [
            [str(each.dtype).removeprefix("torch."), max(1, int(_evaluate(each.span, values)))]
            if isinstance(each, Tensor)
            else _evaluate(each, values)
            for each in self._arguments
        ]
        return sample if total_bytes(sample) <= self._most_bytes else None

    def _value_at(
        self, size: sympy.Expr, free: Sequence[sympy.Symbol], chosen: Mapping[str, int], at: int
    ) -> int:
        return _evaluate(size, {**chosen, **self._all_at(free, at)})

    def _all_at(self, symbols: Sequence[sympy.Symbol], value: int) -> dict[str, int]:
        return {each.name: _clamp(value, *_limits(self._ranges[each])) for each in symbols}

    def _has_hints(self, symbols: set[sympy.Symbol]) -> bool:
        return all(symbol.name in self._hints for symbol in symbols)


@functools.lru_cache(256)
def _limits(allowed: Any) -> tuple[int, int]:
    lower, upper = (
        int(limit) if isinstance(limit, sympy.Integer) else otherwise
        for limit, otherwise in ((allowed.lower, 1), (allowed.upper, 2**40))
    )
    return lower, upper


def _clamp(value: int, lower: int, upper: int) -> int:
    return max(lower, min(value, upper))


def _evaluate(expression: sympy.Expr, values: Mapping[str, float]) -> Any:
    """At made-up sizes a divisor may be 0. That fails a guard, and puts a size in no bucket."""
    try:
        return eval(_compiled(expression), dict(SYMPY_INTERP), values)
    except ZeroDivisionError:
        return 0


@functools.lru_cache(4096)
def _compiled(expression: sympy.Expr) -> Any:
    """SymPy's own substitution is a hundred times slower."""
    return compile(PythonPrinter().doprint(expression), "<size>", "eval")
