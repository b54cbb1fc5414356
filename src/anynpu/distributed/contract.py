"""What the backend asks of a transport, the library that moves the data."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

import torch


class Call(NamedTuple):
    """One checked collective or message."""

    name: str  # of its function in torch.distributed
    outputs: list[torch.Tensor]
    inputs: list[torch.Tensor]
    options: Any = None  # a collective's, from c10d
    # For all_to_all_single, how many elements come from each rank, and go to each.
    counts: tuple[list[int], list[int]] = ([], [])
    peer: int | None = None
    tag: int = 0

    @property
    def is_message(self) -> bool:
        return self.options is None

    @property
    def is_in_place(self) -> bool:
        """Whether it also reads its outputs."""
        return self.name in ("all_reduce", "barrier", "broadcast", "reduce")


class Transfer(Protocol):
    """Calls that a transport has started."""

    def wait(self, timeout: timedelta) -> None:
        """Makes the engine's current stream follow them. With a timeout of 0, the group's holds."""

    def is_done(self) -> bool: ...

    def when_ready(self, callback: Callable[[], None]) -> None:
        """Calls it, on any thread, once `wait` would not block the host."""

    def source_rank(self) -> int:
        """The rank from which a finished message came."""


class Transport(Protocol):
    def start(self, calls: Sequence[Call], *, batched: bool, blocking: bool) -> Transfer:
        """Starts calls on engine tensors, after the work of the engine's current stream.

        Collectives take effect in the order of these calls. If `blocking`, a wait comes next.
        """

    def set_timeout(self, timeout: timedelta) -> None: ...

    def close(self, abort: bool) -> None:
        """Lets started collectives finish first, unless it is to `abort` them."""


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether its memory holds just its values, in order."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
