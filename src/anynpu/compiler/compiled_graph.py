"""Inductor's result for the engine, made to take and return npu tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._inductor.output_code import CompiledFxGraph, CompiledFxGraphConstants

from anynpu.compiler import fakes
from anynpu.compiler.boundary import Boundary
from anynpu.compiler.retarget import Needs
from anynpu.native import core
from anynpu.ops import registry


class CompiledNpuGraph(CompiledFxGraph):
    """Inductor's caches pickle this class itself, so no hit can bypass the re-tagging."""

    boundary: Boundary
    needs: Needs

    @classmethod
    def adopt(cls, graph: CompiledFxGraph, boundary: Boundary, needs: Needs) -> "CompiledNpuGraph":
        graph.__class__ = cls
        assert isinstance(graph, cls)
        graph.boundary, graph.needs = boundary, needs
        return graph

    def after_deserialization(self, constants: CompiledFxGraphConstants) -> str:
        for twin in self.needs.twins:
            twin.define()
        return super().after_deserialization(_OnEngine(constants))

    def post_compile(self, *args: Any, **kwargs: Any) -> None:
        super().post_compile(*args, **kwargs)
        assert self.current_callable
        self.current_callable = self._as_task(self.current_callable)

    def _as_task(self, run: Callable[[list[Any]], Sequence[Any]]) -> Callable[..., list[Any]]:
        boundary = self.boundary
        tensor_positions = {position: i for i, position in enumerate(boundary.tensor_inputs)}
        writes_host = any(position in self.mutated_input_idxs for position in boundary.host_inputs)
        task = core.Task(
            run,
            boundary.device,
            writes=[tensor_positions[position] for position in self.mutated_input_idxs],
            output_devices=boundary.output_devices,
            allocate_outputs=None if writes_host else boundary.allocate_outputs,
            randomness=self.needs.randomness,
            name="torch.compile",
            calls_host=any(registry.is_host_operator(twin.original) for twin in self.needs.twins),
        )
        return task.submit


class _OnEngine(CompiledFxGraphConstants):
    """Frozen weights are not in the cache. They come from the graph, which is still on npu."""

    def __init__(self, constants: CompiledFxGraphConstants) -> None:
        self._constants = constants

    def unwrap(self, g: CompiledFxGraph) -> dict[str, Any]:
        return fakes.to_engine(self._constants.unwrap(g))
