"""What the super kernel asks of an engine."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor

from anynpu import engines
from anynpu.fusion.form import Gemm, Node
from anynpu.fusion.resident.form import Resident


@dataclass(frozen=True)
class Kernel:
    # Takes a name for the task and the npu tensors, and submits it to the current stream.
    submit: Callable[[str, list[Tensor]], None]
    code: Path | None = None  # if it was generated


class Emitter(Protocol):
    """An engine's module."""

    # How many kernels a replay can run at once.
    LANES: int
    # Whether a run reports a bad index as the engine's own kernels do.
    TAKES_INDICES: bool

    def serves(self, gemm: Gemm) -> bool:
        """The launches of one that it refuses are planned anew. It serves every other node."""

    def resident_blocks(self, index: int) -> int:
        """That a resident kernel would have on the npu `index`. With 0 it is given none."""

    def build(self, node: Node | Resident, index: int, early: bool) -> Kernel:
        """For the npu `index`. It may run the kernel, but only on tensors of its own.

        `early` is the option `early_start`.
        """


@functools.cache
def emitter() -> Emitter:
    return importlib.import_module(f"{__package__}.{engines.current().name}")
