"""Lists of lengths that a graph keeps in device memory, so that one copy updates all its layers.

While auto dispatch or an update issues an operator, it offers it a slot. An operator that can read
its list from there calls `place`. Later updates that change only that list issue nothing.
"""

import functools
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from anynpu.device import streams
from anynpu.native import core

# A captured address cannot move, so memory comes in chunks, each for this many like lists.
_LISTS_IN_A_CHUNK = 64
# The most that CUDA copies from pageable memory without waiting.
_CHUNK_BYTES = 2**16
_BYTES = 4
# Triton compiles a kernel again for a pointer that is less aligned than this.
_ALIGNMENT = 16


class Argument(NamedTuple):
    handler: type
    key: str  # in an update
    place: int | str  # its position or keyword


@dataclass(frozen=True, slots=True)
class Slot:
    tensor: torch.Tensor
    padded: torch.Tensor  # reaches to the next slot
    span: slice  # of the host's bytes
    format: struct.Struct


class Contents:
    """The host's copy of every slot, with the largest value that each entry may take."""

    def __init__(self, values: bytearray, limits: bytearray) -> None:
        self.values = values
        self.limits = limits

    def copy(self) -> "Contents":
        return Contents(self.values.copy(), self.limits.copy())

    def is_within_limits(self) -> bool:
        values, limits = (np.frombuffer(each, np.uint32) for each in (self.values, self.limits))
        return not np.count_nonzero(values > limits)


class ResidentLists:
    def __init__(self) -> None:
        self.contents = Contents(bytearray(), bytearray())
        self._chunks: list[tuple[slice, torch.Tensor]] = []
        self._used = 0

    def install(self, contents: Contents, stream: torch.Stream, group: "core.GroupHandle") -> None:
        """Replays get `contents` in the order of `stream`. `group` is any of the graph's."""
        for span, tensor in self._chunks:
            core.install_write(stream, group, tensor, contents.values[span])

    def reserve(self, idle: torch.Stream, count: int) -> Slot:
        """Memory is allocated on `idle`, which is not capturing, and so outside the pool."""
        size = -(-count * _BYTES // _ALIGNMENT) * _ALIGNMENT
        if self._used + size > len(self.contents.values):
            self._used = len(self.contents.values)
            more = max(size, min(size * _LISTS_IN_A_CHUNK, _CHUNK_BYTES))
            with streams.stream(idle), torch.inference_mode(False):
                # In deterministic mode, a larger `empty` would launch a fill.
                chunk = torch.empty(0, dtype=torch.int32, device=idle.device)
                chunk.set_(torch.UntypedStorage(more, device=idle.device))
            self._chunks.append((slice(self._used, self._used + more), chunk))
            self.contents.values += bytes(more)
            self.contents.limits += bytes(more)
        whole, chunk = self._chunks[-1]
        start, self._used = self._used, self._used + size
        padded = chunk.narrow(0, (start - whole.start) // _BYTES, size // _BYTES)
        return Slot(padded[:count], padded, slice(start, start + count * _BYTES), _format_of(count))


class Offer:
    """A context in which the calling thread's next `place` goes to `contents`."""

    def __init__(self, contents: Contents, slot_for: Callable[[int], Slot | None]) -> None:
        self.taken: Slot | None = None
        self.values: Sequence[int] = ()
        self.limit = 0
        self._contents = contents
        self._slot_for = slot_for

    def __enter__(self) -> Self:
        _thread.offer = self
        return self

    def __exit__(self, *_: object) -> None:
        _thread.offer = None

    def take(self, values: Sequence[int], limit: int) -> torch.Tensor | None:
        slot = self._slot_for(len(values))
        if slot is None or len(values) != len(slot.tensor):
            return None
        self._contents.values[slot.span] = slot.format.pack(*values)
        self._contents.limits[slot.span] = slot.format.pack(*[limit] * len(values))
        self.taken, self.values, self.limit = slot, values, limit
        return slot.tensor


def integers_of(value: Any) -> Any:
    """A CPU tensor of lengths as a list. None for another tensor."""
    if isinstance(value, torch.Tensor):
        is_host_list = value.is_cpu and value.dtype in (torch.int32, torch.int64)
        return value.tolist() if is_host_list else None
    return value


@functools.cache
def _format_of(count: int) -> struct.Struct:
    return struct.Struct(f"{count}I")


class _Thread(threading.local):
    offer: Offer | None = None


_thread = _Thread()


def place(values: Sequence[int], limit: int) -> torch.Tensor | None:
    """An int32 npu tensor that holds `values` in replays, or None if no graph is offering one.

    Updates may put there as many other integers from 0 to `limit`, unseen by the operator.
    """
    if (offer := _thread.offer) is None:
        return None
    _thread.offer = None
    return offer.take(values, limit) if values else None
