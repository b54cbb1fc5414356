"""Launches one of Inductor's Triton kernels without deciding again what its first launch decided.

Shape groups and users' autotune keys choose among several autotuners before each launch. Skipping
the preamble of the autotuner's `run` saves more time than that choice takes.
"""

from collections.abc import Callable
from typing import Any

from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.autograd import profiler
from torch.utils._debug_mode import get_active_debug_mode


class SettledKernel:
    def __init__(self, tuner: Any) -> None:
        self._tuner = tuner
        self._launcher: Callable[..., Any] = self._run_and_settle

    def launcher(self) -> Callable[..., Any]:
        """Stands for the autotuner's `run`. A profiler or a debug mode needs the real one."""
        if profiler._is_profiler_enabled or get_active_debug_mode():
            return self._tuner.run
        return self._launcher

    def _run_and_settle(self, *arguments: Any, stream: int) -> Any:
        result = self._tuner.run(*arguments, stream=stream)
        self._launcher = _quickest_launcher(self._tuner)
        return result


def _quickest_launcher(tuner: Any) -> Callable[..., Any]:
    is_debugged = tuner.triton_interpret or tuner.dump_launch_params or tuner.dump_launch_tensors
    if is_debugged or type(tuner) is not CachingAutotuner or len(tuner.launchers) != 1:
        return tuner.run
    if any(_needs_scratch(each.kernel) for each in tuner.compile_results):
        # Each thread needs the allocator that `run` sets, and PyTorch's own shortcut skips it too.
        tuner._cache_eligible, tuner._cached_launcher = False, None
        return tuner.run
    return getattr(tuner, "_cached_launcher", None) or tuner.launchers[0]


def _needs_scratch(kernel: Any) -> bool:
    """A statically launched kernel has no metadata, and no scratch memory."""
    return hasattr(kernel, "metadata") and kernel.metadata.global_scratch_size > 0
