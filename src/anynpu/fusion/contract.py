"""What the super kernel asks of an engine."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor

from anynpu import engines
from anynpu.fusion.products import ProductRecipe
from anynpu.fusion.recipes import Recipe


@dataclass(frozen=True)
class Kernel:
    # Takes a name for the task and the npu tensors, and submits it to the current stream.
    submit: Callable[[str, list[Tensor]], None]
    code: Path | None = None  # if it was generated


class Kernels(Protocol):
    """An engine's module. Building a kernel may run it, but only on tensors of its own.

    `index` is that of an npu device, and `early` is the option `early_start`.
    """

    # How many kernels a replay can run at once.
    LANES: int
    # Whether compiled code reports a bad index as the engine's own kernels do.
    TAKES_INDICES: bool
    # Whether a product takes in the vector operators around it.
    FUSES_PRODUCTS: bool

    def takes_product(self, recipe: ProductRecipe) -> bool: ...
    def build_product(self, recipe: ProductRecipe, index: int, early: bool) -> Kernel: ...
    def build_run(self, recipe: Recipe, index: int, early: bool) -> Kernel: ...


@functools.cache
def kernels() -> Kernels:
    return importlib.import_module(f"{__package__}.{engines.current().name}")
