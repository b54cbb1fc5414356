"""What a package must remember of its graph from before the move to the engine."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from anynpu import engines
from anynpu.compiler import fakes, nodes
from anynpu.graphs.records import is_npu_tensor


@dataclass(frozen=True)
class TracedModel:
    """On the cpu engine, nothing else tells an npu tensor from one of the host."""

    device: int
    npu_inputs: frozenset[str]
    # True on npu, False on the host, and None for an output that is None.
    outputs_on_npu: tuple[bool | None, ...]
    uses_host: bool
    # The weights' storages, by address.
    storages: dict[int, torch.UntypedStorage]

    @classmethod
    def of(cls, module: GraphModule) -> "TracedModel":
        graph = module.graph
        devices = set(fakes.npu_indices([nodes.traced_value(node) for node in graph.nodes]))
        if len(devices) > 1:
            raise RuntimeError(
                "A package runs on one npu device, but this model uses "
                + " and ".join(f"npu:{index}" for index in sorted(devices))
            )
        inputs = graph.find_nodes(op="placeholder")
        outputs = nodes.traced_values(graph.output_node().args[0])
        weights = [each for each in attributes(module).values() if not each.is_mkldnn]
        return cls(
            devices.pop(),
            frozenset(str(n.target) for n in inputs if is_npu_tensor(nodes.traced_value(n))),
            tuple(None if output is None else is_npu_tensor(output) for output in outputs),
            any(map(_is_host_work, graph.nodes)),
            {(storage := each.untyped_storage()).data_ptr(): storage for each in weights},
        )

    def was_on_npu(self, constant: torch.Tensor) -> bool:
        """Also answers for the constants that Inductor has made since."""
        if constant.is_mkldnn or constant.device.type != engines.current().name:
            return False
        storage = self.storages.get(constant.untyped_storage().data_ptr())
        return storage is None or storage.device.type == "npu"

    def as_traced(self, constant: torch.Tensor) -> torch.Tensor:
        """Shares the storage that it had, so that models which share a weight store it once."""
        if not self.was_on_npu(constant):
            return constant
        storage = self.storages.get(constant.untyped_storage().data_ptr())
        if storage is None:
            storage = constant.untyped_storage().to(device=torch.device("npu", self.device))
        restored = torch.empty(0, dtype=constant.dtype, device=storage.device)
        return restored.set_(storage, constant.storage_offset(), constant.shape, constant.stride())


def _is_host_work(node: Node) -> bool:
    """A given scalar is read at the launch. Any other host tensor takes a copy or a kernel."""
    value = nodes.traced_value(node)
    if not (node.users and torch.is_tensor(value) and value.is_cpu):
        return False
    return node.op.startswith("call_") or value.dim() > 0


def attributes(module: GraphModule) -> dict[str, torch.Tensor]:
    """The tensors that the graph reads from its module, by their dotted names."""
    names: list[Any] = [node.target for node in module.graph.find_nodes(op="get_attr", sort=False)]
    values = {name: operator.attrgetter(name)(module) for name in names}
    return {name: value for name, value in values.items() if torch.is_tensor(value)}
