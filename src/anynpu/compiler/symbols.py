"""Turns traced sizes into Python source that computes them from a graph's run-time inputs.

It is source because a cache has to hold it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, SymExprPrinter

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression(value: Any) -> str:
    """For a literal, a symbolic number, or a list of those. The result still names symbols."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(expression, value))}]"
    return SymExprPrinter().doprint(value.node.expr) if isinstance(value, SYMBOLIC) else repr(value)


def sources(inputs: Sequence[Any]) -> dict[str, str]:
    """For the name of each symbol in the traced `inputs`, where a call has its value."""
    places = {}
    for position, value in enumerate(inputs):
        name = f"inputs[{position}]"
        if not torch.is_tensor(value):
            places[name] = value
            continue
        places[f"{name}.storage_offset()"] = value.storage_offset()
        for dim in range(value.dim()):
            places[f"{name}.size({dim})"] = value.size(dim)
            places[f"{name}.stride({dim})"] = value.stride(dim)
    return {
        str(value.node.expr): place
        for place, value in reversed(places.items())
        if isinstance(value, SYMBOLIC) and isinstance(value.node.expr, sympy.Symbol)
    }


def closed(body: str, symbols: dict[str, str]) -> str:
    """Binds the symbols that `body` names, so that only `inputs` is left open."""
    return f"(lambda {', '.join(symbols)}: {body})({', '.join(symbols.values())})"


def evaluate(source: str, inputs: Sequence[Any]) -> Any:
    return _function_of(source)(inputs)


@functools.lru_cache(maxsize=1024)
def _function_of(source: str) -> Any:
    return eval(f"lambda inputs: {source}", {**SYMPY_INTERP, "torch": torch})
