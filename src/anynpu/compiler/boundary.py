"""Where a compiled graph's inputs and outputs live, as plain data that a cache can hold."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from anynpu.compiler import fakes, nodes, symbols
from anynpu.compiler.graphed import Profile
from anynpu.compiler.symbols import SYMBOLIC, expression
from anynpu.graphs.records import is_npu_tensor
from anynpu.native import core


@dataclass(frozen=True)
class Boundary:
    profile: Profile
    # An npu index or core.ON_HOST for each output that is a tensor.
    output_devices: tuple[int, ...]
    # An expression that allocates the outputs without running the graph. None if a shape depends on
    # data, or the host needs a result.
    allocation: str | None

    def allocate_outputs(self, inputs: list[Any]) -> list[Any] | None:
        return None if self.allocation is None else symbols.evaluate(self.allocation, inputs)


class TracedBoundary:
    """A graph's inputs and outputs as they were traced, before it moves to the engine."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        self._inputs = [
            nodes.traced_value(node, given)
            for node, given in zip(placeholders, inputs, strict=True)
        ]
        self._outputs = list(nodes.traced_values(module.graph.output_node().args[0]))
        self._values = tree_leaves([nodes.traced_value(node) for node in module.graph.nodes])
        self._computed = tree_leaves(nodes.traced_values(nodes.calls(module)))
        self._has_host_seed = any(map(nodes.returns_seed_on_host, module.graph.nodes))

    def profile(self) -> Profile:
        tensors = {i: value for i, value in enumerate(self._inputs) if torch.is_tensor(value)}
        return Profile(
            device=fakes.npu_indices(self._values)[0],
            sizes=symbols.sources(self._inputs),
            npu_inputs=tuple(i for i, value in tensors.items() if is_npu_tensor(value)),
            host_inputs=tuple(i for i, value in tensors.items() if not is_npu_tensor(value)),
            obstacle=self._obstacle(),
        )

    def finish(self, output_strides: Sequence[Sequence[str] | None]) -> Boundary:
        """`output_strides` are the expressions that Inductor chose."""
        places = [fakes.npu_index(value) for value in self._outputs if torch.is_tensor(value)]
        allocation = None
        if None not in places and not _depends_on_data(self._outputs) and not self._has_host_seed:
            outputs = f"[{', '.join(map(self._allocate, self._outputs, output_strides))}]"
            allocation = symbols.closed(outputs, symbols.sources(self._inputs))
        devices = tuple(core.ON_HOST if place is None else place for place in places)
        return Boundary(self.profile(), devices, allocation)

    def _obstacle(self) -> str | None:
        if len(set(fakes.npu_indices(self._values))) > 1:
            return "it uses several devices"
        if any(torch.is_tensor(value) and not is_npu_tensor(value) for value in self._computed):
            return "it computes on the CPU"
        if _depends_on_data(self._values):
            return "a shape or a number in it depends on data"
        if self._has_host_seed:
            return "its attention dropout keeps a seed on the CPU"
        if not all(isinstance(value, (torch.Tensor, int, *SYMBOLIC)) for value in self._inputs):
            return "an input is neither a tensor nor a size"
        return None

    def _allocate(self, output: Any, strides: Sequence[str] | None) -> str:
        if not torch.is_tensor(output):
            return expression(output)
        sizes, own_strides = expression(output.shape), expression(output.stride())
        chosen_strides = own_strides if strides is None else f"[{', '.join(strides)}]"
        # A training graph hands its weights, and views of them, to its backward.
        if chosen_strides == own_strides and (position := self._viewed_input(output)) is not None:
            shift = expression(output.storage_offset() - self._inputs[position].storage_offset())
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


def _depends_on_data(values: Sequence[Any]) -> bool:
    sized = [value for value in values if isinstance(value, (torch.Tensor, *SYMBOLIC))]
    return bool(free_unbacked_symbols(sized))
