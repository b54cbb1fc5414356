"""Repeats an eager launch on a GPU, skipping enough of Triton's Python to pay for the task.

An npu tensor's address is the GPU's, so work that runs at once needs no engine tensors. Whatever is
held, recorded, observed or hooked takes the long way.
"""

from collections.abc import Hashable
from typing import Any

from triton import JITFunction, knobs
from triton.compiler import CompiledKernel
from triton.runtime import driver

from anynpu.compiler.user_kernels import launch, tasks
from anynpu.compiler.user_kernels.dialect import gpu
from anynpu.device import observers
from anynpu.engines.cuda import launches
from anynpu.native import core


class _Held(Exception):
    pass


class Repeats:
    """The launches that one kernel has made."""

    def __init__(self, kernel: JITFunction) -> None:
        self._kernel = gpu.twin_of(kernel)
        self._bind = next(iter(self._kernel.device_caches.values()))[-1]
        self._known: dict[Hashable, tuple[CompiledKernel, int, Any]] = {}

    def remember(
        self, compiled: CompiledKernel, device: int, args: Any, kwargs: dict[str, Any]
    ) -> None:
        bound, key, _ = self._describe(args, kwargs)
        values = bound.values()
        is_flat = len(tasks.tensors_in(values)) == sum(type(x) in tasks.TENSORS for x in values)
        if is_flat and _has_hash(key) and key not in self._known:
            name, hardware = f"triton::{self._kernel.__name__}", core.hardware_index(device)
            task = core.Task(_launcher(compiled, hardware), device, (), (), _refuse, name=name)
            self._known[key] = compiled, device, task.submit

    def run(self, grid: Any, args: Any, kwargs: dict[str, Any]) -> CompiledKernel | None:
        """None if it has launched nothing."""
        try:
            bound, key, options = self._describe(args, kwargs)
            compiled, device, submit = self._known[key]
        except (KeyError, TypeError):
            return None
        if core.is_recording(device) or observers.is_anyone_there() or self._needs_care():
            return None
        sizes = grid(options | bound) if callable(grid) else grid
        try:
            submit([launch.checked_grid(self._kernel.__name__, sizes), bound.values()])
        except _Held:
            return None
        return compiled

    def _describe(self, args: Any, kwargs: dict[str, Any]) -> tuple[dict[str, Any], Hashable, Any]:
        bound, specialization, options = self._bind(*args, **kwargs)
        for value in bound.values():
            if type(value) in tasks.TENSORS:
                specialization.append(value.device)
        return bound, (knobs.runtime.debug, *specialization, *options.items()), options

    def _needs_care(self) -> bool:
        """Whether a hook is waiting, or a global has changed."""
        for (name, _), (value, scope) in self._kernel.used_global_vals.items():
            if name not in scope or scope[name] != value:
                return True
        return bool(
            self._kernel.pre_run_hooks
            or launches.is_hooked()
            or knobs.runtime.add_stages_inspection_hook
        )


def _launcher(compiled: CompiledKernel, hardware: int) -> Any:
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    stream_of = driver.active.get_current_stream

    def launch_now(inputs: list[Any]) -> list[Any]:
        grid, values = inputs
        x, y, z = (*grid, 1, 1)[:3]
        run(x, y, z, stream_of(hardware), function, metadata, None, None, None, *values)
        return []

    return launch_now


def _refuse(inputs: list[Any]) -> None:
    raise _Held


def _has_hash(key: Hashable) -> bool:
    """An option may be a dict."""
    try:
        hash(key)
    except TypeError:
        return False
    return True
