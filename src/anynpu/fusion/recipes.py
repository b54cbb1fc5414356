"""A run as a function of its tensors, with no address in it. A model's layers have equal ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from anynpu.fusion.views import Layout, Path


@dataclass(frozen=True)
class Part:
    tensor: int  # among the reads, the writes and then the locals
    path: Path


@dataclass(frozen=True)
class Constant:
    """A 0-dimensional tensor that was on the host."""

    value: float
    dtype: torch.dtype


@dataclass(frozen=True)
class Number:
    """An element of the last argument."""

    position: int
    # With none, it would be rounded to the dtype of a half-precision tensor.
    dimensions: int


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]  # of torch.ops.aten
    positional: list[Any]
    keywords: dict[str, Any]
    results: list[Part | None]  # empty if it works in place

    def __repr__(self) -> str:
        return f"{self.results} = {self.function}({self.positional}, {self.keywords})"


@dataclass(frozen=True)
class Recipe:
    reads: tuple[Layout, ...]
    writes: tuple[Layout, ...]
    locals: tuple[Layout, ...]
    numbers: int
    calls: tuple[Call, ...]
    # Integers are promoted to it.
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    @property
    def arguments(self) -> list[Layout]:
        numbers = [Layout(torch.float32, (self.numbers,), (1,))] if self.numbers else []
        return [*self.reads, *self.writes, *numbers]

    @property
    def written(self) -> list[int]:
        return list(range(len(self.reads), len(self.reads) + len(self.writes)))

    def run(self, *arguments: Tensor) -> tuple[()]:
        """The plain way to compute it, which Inductor traces."""
        device = arguments[0].device
        tensors = [*arguments[: len(self.reads) + len(self.writes)]]
        for dtype, sizes, strides, _ in self.locals:
            tensors.append(torch.empty_strided(sizes, strides, dtype=dtype, device=device))

        def given(value: Any) -> Any:
            match value:
                case list():
                    return list(map(given, value))
                case Part(tensor, path):
                    return path.follow(tensors[tensor])
                case Constant(number, dtype):
                    return torch.full((), number, dtype=dtype, device=device)
                case Number(position, dimensions):
                    return arguments[-1][position].view([1] * dimensions)
            return value

        for call in self.calls:
            keywords = {name: given(each) for name, each in call.keywords.items()}
            results = call.function(*given(call.positional), **keywords)
            several = results if isinstance(results, tuple) else (results,)
            for part, result in zip(call.results, several, strict=False):
                if part and result is not None:
                    given(part).copy_(result)
        return ()
