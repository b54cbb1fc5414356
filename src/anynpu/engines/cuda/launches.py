"""Launches a Triton kernel that has been compiled, with as little of Triton's Python as will do."""

from typing import Any

from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime import driver


def is_hooked() -> bool:
    """Whether a profiler has asked Triton to tell it of each launch."""
    before, after = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


def again(kernel: CompiledKernel, gpu: int, grid: tuple[int, ...], args: tuple[Any, ...]) -> None:
    """`kernel[grid](*args)`, for a grid of three sizes. `gpu` must be the current one."""
    if is_hooked():
        return kernel[grid](*args)
    stream = driver.active.get_current_stream(gpu)
    kernel.run(*grid, stream, kernel.function, kernel.packed_metadata, None, None, None, *args)
