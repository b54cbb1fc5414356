"""Makes an update by hand cheap when it differs from the group's last only in a list of lengths.

The first update has the operator read that list from a resident slot. Later ones then only fill
the slot and keep the kernels, so they need neither the operator nor the engine's capture.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from anynpu.device.dynamo import never_compile
from anynpu.device.streams import current_stream
from anynpu.graphs.resident import Offer, ResidentLists, Slot, integers_of
from anynpu.native import core

_P = ParamSpec("_P")
_R = TypeVar("_R")

# The groups of a graph have neighbouring slots, so that a replay fills them with one copy.
_lists_by_graph: weakref.WeakValueDictionary[int, ResidentLists] = weakref.WeakValueDictionary()


class _Call(NamedTuple):
    binding: object  # everything but the values in the list
    slot: Slot
    entries: int
    limit: int


class Repeater:
    """Follows the updates of one group."""

    def __init__(self, group: "core.GroupHandle") -> None:
        self._lists = _lists_by_graph.setdefault(group.graph, ResidentLists())
        self._slots: dict[int, Slot] = {}  # by their number of entries
        self._last: tuple[_Call, core.Repeatable] | None = None
        # Of the update that is open.
        self.write: tuple[torch.Tensor, bytes] | None = None
        self._new_call: _Call | None = None

    def repeat(self, binding: object, values: Any, device: int) -> bool:
        if self._last is None:
            return False
        (known, slot, count, limit), earlier = self._last
        if binding != known:
            return False
        # The operator is the one to say what is wrong with them.
        lengths = core.lengths_up_to(limit, values[:count])
        if lengths is None or not core.repeat_update(earlier, device):
            return False
        self.write, self._new_call = (slot.padded, slot.format.pack(*lengths)), None
        return True

    def issue(self, call: Callable[[], _R], binding: object, values: Any, device: int) -> _R:
        with Offer(self._lists.contents, functools.partial(self._slot_for, device)) as offer:
            result = call()
        if slot := offer.taken:
            count = len(offer.values)
            self.write = slot.padded, slot.format.pack(*offer.values)
            is_as_given = list(offer.values) == list(values[:count])
            self._new_call = _Call(binding, slot, count, offer.limit) if is_as_given else None
        return result

    def install(self, stream: torch.Stream, replacement: "core.Replacement") -> None:
        """For an update that has a `write`."""
        core.install_update(stream, replacement, *self.write or ())
        if self._new_call and len(replacement) == 1:
            self._last = self._new_call, replacement.repeatable()

    def _slot_for(self, device: int, count: int) -> Slot:
        if count not in self._slots:
            self._slots[count] = self._lists.reserve(current_stream(device), count)
        return self._slots[count]


# By the device and the id of their streams.
open_updates: dict[tuple[int, int], Repeater] = {}


def repeatable(name: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """For the function of an operator that gives its argument `name` to `resident.place`.

    The function takes a tensor first, and ignores `workspace`. It returns `out` if that is a
    sequence, and otherwise nothing.
    """

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        names = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not open_updates:
                return function(*args, **kwargs)
            given = dict(zip(names, args, strict=False), **kwargs)
            device = given[names[0]].get_device()
            update = open_updates.get((device, core.current_stream_id(device)))
            values = integers_of(given.pop(name, None))
            if update is None or update.write or not isinstance(values, (list, tuple)):
                return function(*args, **kwargs)
            given.pop("workspace", None)
            binding = function, len(values), core.binding_of(given)
            if update.repeat(binding, values, device):
                return None if isinstance(given["out"], torch.Tensor) else tuple(given["out"])
            return update.issue(lambda: function(*args, **kwargs), binding, values, device)

        never_compile(call)
        return call

    return decorate
