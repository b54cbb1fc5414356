"""Which work is known to come before which, kept in vector clocks.

PyTorch's stream sanitizer has such clocks, but importing it turns on CUDA's trace hooks for good.
They slow every kernel, and turn any error that is raised under a device guard into a SystemError.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from anynpu.strict.views import StreamKey

# Stands for every ExternalEvent at once. A replay may wait for one before it is recorded.
_FLAGS = (-1, -1)
_HCCL = -2
# The last task of each stream that is known to be over. `|` takes the later of two.
Clock = Counter[StreamKey]


class Moment(NamedTuple):
    """One task's place in its stream, and the user's line behind it."""

    stream: StreamKey
    number: int
    task: str
    line: str

    def __str__(self) -> str:
        return f"{self.task} at {self.line}, on {name_of(self.stream)}"


def hccl_stream(device: int) -> StreamKey:
    """On a card, collectives have streams of their own. One stands for all of a device's."""
    return device, _HCCL


def name_of(stream: StreamKey) -> str:
    device, number = stream
    name = {0: "the default stream", _HCCL: "hccl's stream"}.get(number, f"stream {number}")
    return f"{name} of npu:{device}"


class Order:
    def __init__(self) -> None:
        self._host = Clock()
        self._streams: defaultdict[StreamKey, Clock] = defaultdict(Clock)
        self._events: defaultdict[Hashable, Clock] = defaultdict(Clock)
        self._tasks = 0
        self._gated: set[StreamKey] = set()

    def advance(self, stream: StreamKey, task: str, line: str) -> Moment:
        self._tasks += 1
        self._streams[stream][stream] = self._tasks
        return Moment(stream, self._tasks, task, line)

    def precedes(self, earlier: Moment, stream: StreamKey) -> bool:
        """Whether it is over before anything that `stream` gets from now on."""
        return earlier.number <= self._streams[stream][earlier.stream] or self.is_finished(earlier)

    def is_finished(self, moment: Moment) -> bool:
        return moment.number <= self._host[moment.stream]

    def record(self, event: Hashable, stream: StreamKey) -> None:
        self._events[event] = self._streams[stream].copy()

    def wait(self, event: Hashable, stream: StreamKey) -> None:
        self._streams[stream] |= self._events[event]

    def finish_event(self, event: Hashable) -> None:
        self._host |= self._events[event]

    def finish_stream(self, stream: StreamKey) -> None:
        self._host |= self._streams[stream]

    def record_flag(self, stream: StreamKey) -> None:
        for waiter in (_FLAGS, *self._gated):
            self.follow(waiter, stream)

    def wait_for_flag(self, stream: StreamKey) -> None:
        self._gated.add(stream)
        self.follow(stream, _FLAGS)

    def follow(self, waiter: StreamKey, stream: StreamKey) -> None:
        self._streams[waiter] |= self._streams[stream]
