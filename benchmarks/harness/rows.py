"""How a workload describes a row of the table. A description is cheap: it holds no tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import torch

from benchmarks.harness.meters import Meter

T = TypeVar("T")
Prepare = Callable[[torch.device], Meter]
Work = tuple[float, str]  # what one step does, such as (2e9, "FLOP")


@dataclass(frozen=True)
class Context:
    engine: str
    quick: bool
    # The most "B" and "FLOP" that the hardware can do in a second, where that is known.
    peaks: dict[str, float] = field(default_factory=dict)

    def pick(self, *, cpu: T, cuda: T, quick: T) -> T:
        """The size that suits this run."""
        return quick if self.quick else {"cpu": cpu, "cuda": cuda}[self.engine]

    @property
    def dtype(self) -> torch.dtype:
        """The type in which the engine is normally used."""
        return {"cpu": torch.float32, "cuda": torch.bfloat16}[self.engine]

    def against_peak(self, title: str, size: int, share: float) -> tuple[str, "Target"]:
        """A row's title and target, if it is to read `size` bytes at a share of the peak."""
        if "B" not in self.peaks:
            return title, Target("absolute")
        target = Target("absolute", at_most=size / (share * self.peaks["B"]))
        return f"{title}. The target is {share:.0%} of peak bandwidth", target


@dataclass(frozen=True)
class Target:
    """A row's figure and its bound. With no bound, the figure is only reported.

    The figure is ours / peer for "ratio", peer / ours for "speedup", ours - peer for "excess",
    and ours alone for "absolute". Of several peers, the one with the lowest median counts.
    """

    figure: Literal["ratio", "speedup", "excess", "absolute"]
    at_most: float | None = None
    at_least: float | None = None


@dataclass(frozen=True)
class Side:
    """One contestant. A plain side gets the engine's own device, in a process with no npu."""

    label: str
    prepare: Prepare
    plain: bool = False
    # A further target: ours takes at most this peer's figure times the first, plus the second.
    allowance: tuple[float, float] | None = None


@dataclass(frozen=True)
class Row:
    name: str  # "group/what": one plot is drawn for each group
    title: str
    target: Target
    sides: Sequence[Side]  # ours, then the peers
    unit: str = "s"
    work: Work | list[Work] | None = None  # for a rate; a list has an entry for each side
    rounds: int = 21
    fresh_processes: bool = False  # for every round, when a process's history would show
    tolerance: float = 1e-2  # the relative error allowed between the sides' outputs
    point: tuple[str, int] | None = None  # the curve that the row is plotted on, and its size there


def against_plain(prepare: Prepare) -> list[Side]:
    """The same code on npu and on the plain engine."""
    return [Side("npu", prepare), Side("plain", prepare, plain=True)]
