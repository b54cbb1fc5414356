"""Launches one of Inductor's Triton kernels without deciding again what its first launch decided.

We choose among autotuners before each launch. Skipping their preamble more than pays for that.
"""

from collections.abc import Callable
from typing import Any

from torch.autograd import profiler
from torch.utils._debug_mode import get_active_debug_mode


class SettledKernel:
    def __init__(self, tuner: Any) -> None:
        self._tuner = tuner
        self._launcher: Callable[..., Any] = self._run_and_settle

    def launcher(self) -> Callable[..., Any]:
        """Does what the autotuner's `run` does. Only that tells a profiler about the launch."""
        if profiler._is_profiler_enabled or get_active_debug_mode():
            return self._tuner.run
        return self._launcher

    def _run_and_settle(self, *arguments: Any, stream: int) -> Any:
        tuner = self._tuner
        result = tuner.run(*arguments, stream=stream)
        is_debugged = (
            tuner.triton_interpret or tuner.dump_launch_params or tuner.dump_launch_tensors
        )
        if is_debugged or any(_needs_scratch(each.kernel) for each in tuner.compile_results):
            self._launcher = tuner.run
        else:
            # Later versions of PyTorch make a quicker one of their own.
            self._launcher = getattr(tuner, "_cached_launcher", None) or tuner.launchers[0]
        return result


def _needs_scratch(kernel: Any) -> bool:
    """`run` sets the allocator for it, which each thread has its own of."""
    return hasattr(kernel, "metadata") and kernel.metadata.global_scratch_size > 0
