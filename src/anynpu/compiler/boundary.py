"""Where a compiled graph's inputs and outputs live, as plain data that a cache can hold."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import sympy
import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import (
    SYMPY_INTERP,
    SymExprPrinter,
    free_unbacked_symbols,
)
from torch.multiprocessing.reductions import StorageWeakRef

from anynpu.compiler import fakes, nodes
from anynpu.native import core

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Boundary:
    device: int
    # Positions in the graph's inputs.
    tensor_inputs: tuple[int, ...]
    host_inputs: tuple[int, ...]
    # An npu index or core.ON_HOST for each output that is a tensor.
    output_devices: tuple[int, ...]
    # A Python expression that allocates the outputs from `inputs`, without running the graph. None
    # if a shape depends on data, or the host needs a result.
    allocation: str | None

    def allocate_outputs(self, inputs: list[Any]) -> list[Any] | None:
        if self.allocation is None:
            return None
        return eval(_compiled(self.allocation), {**SYMPY_INTERP, "torch": torch, "inputs": inputs})


class TracedBoundary:
    """A graph's inputs and outputs as they were traced, before it moves to the engine."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        self._inputs = [
            node.meta.get("val", given) for node, given in zip(placeholders, inputs, strict=True)
        ]
        self._outputs = list(nodes.traced_values(module.graph.output_node().args[0]))
        self._device = fakes.npu_indices([node.meta.get("val") for node in module.graph.nodes])[0]

    def finish(self, output_strides: Sequence[Sequence[str] | None]) -> Boundary:
        """`output_strides` are the expressions that Inductor chose."""
        tensors = {i: value for i, value in enumerate(self._inputs) if torch.is_tensor(value)}
        places = [fakes.npu_index(value) for value in self._outputs if torch.is_tensor(value)]
        predictable = None not in places and not free_unbacked_symbols(
            [value for value in self._outputs if isinstance(value, (torch.Tensor, *_SYMBOLIC))]
        )
        return Boundary(
            device=self._device,
            tensor_inputs=tuple(tensors),
            host_inputs=tuple(i for i, value in tensors.items() if fakes.npu_index(value) is None),
            output_devices=tuple(core.ON_HOST if place is None else place for place in places),
            allocation=self._allocation(output_strides) if predictable else None,
        )

    def _allocation(self, output_strides: Sequence[Sequence[str] | None]) -> str:
        sources = self._symbol_sources()
        outputs = map(self._allocate, self._outputs, output_strides)
        return (
            f"(lambda {', '.join(sources)}: [{', '.join(outputs)}])({', '.join(sources.values())})"
        )

    def _symbol_sources(self) -> dict[str, str]:
        candidates = {}
        for position, value in enumerate(self._inputs):
            name = f"inputs[{position}]"
            if not torch.is_tensor(value):
                candidates[name] = value
                continue
            candidates[f"{name}.storage_offset()"] = value.storage_offset()
            for dim in range(value.dim()):
                candidates[f"{name}.size({dim})"] = value.size(dim)
                candidates[f"{name}.stride({dim})"] = value.stride(dim)
        return {
            str(value.node.expr): source
            for source, value in candidates.items()
            if isinstance(value, _SYMBOLIC) and isinstance(value.node.expr, sympy.Symbol)
        }

    def _allocate(self, output: Any, strides: Sequence[str] | None) -> str:
        if not torch.is_tensor(output):
            return _expression(output)
        sizes = f"[{', '.join(map(_expression, output.shape))}]"
        own_strides = f"[{', '.join(map(_expression, output.stride()))}]"
        chosen_strides = own_strides if strides is None else f"[{', '.join(strides)}]"
        # A training graph hands its weights, and views of them, to its backward.
        if chosen_strides == own_strides and (position := self._viewed_input(output)) is not None:
            shift = _expression(output.storage_offset() - self._inputs[position].storage_offset())
            base = f"inputs[{position}]"
            return f"{base}.as_strided({sizes}, {own_strides}, {base}.storage_offset() + {shift})"
        options = f"dtype={output.dtype}, device='{output.device}'"
        return f"torch.empty_strided({sizes}, {chosen_strides}, {options})"

    def _viewed_input(self, output: torch.Tensor) -> int | None:
        return self._input_storages.get((StorageWeakRef(output.untyped_storage()), output.dtype))

    @functools.cached_property
    def _input_storages(self) -> dict[tuple[StorageWeakRef, torch.dtype], int]:
        return {
            (StorageWeakRef(value.untyped_storage()), value.dtype): position
            for position, value in enumerate(self._inputs)
            if torch.is_tensor(value)
        }


def _expression(value: Any) -> str:
    return (
        SymExprPrinter().doprint(value.node.expr) if isinstance(value, _SYMBOLIC) else repr(value)
    )


@functools.lru_cache(maxsize=1024)
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<npu outputs>", "eval")
