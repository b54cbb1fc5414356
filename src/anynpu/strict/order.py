"""Which work is known to come before which, kept in the vector clocks of PyTorch's sanitizer."""

from typing import Any, NamedTuple

from torch.cuda._sanitizer import StreamSynchronizations

from anynpu.strict.views import StreamKey

# Stands for every ExternalEvent at once. A replay may wait for one before it is recorded.
_FLAGS = (-1, -1)


class Moment(NamedTuple):
    """One task's place in its stream, and the user's line behind it."""

    stream: StreamKey
    number: int
    task: str
    line: str

    def __str__(self) -> str:
        return f"{self.task} at {self.line}, on {name_of(self.stream)}"


def name_of(stream: StreamKey) -> str:
    return f"{f'stream {stream[1]}' if stream[1] else 'the default stream'} of npu:{stream[0]}"


class Order:
    def __init__(self) -> None:
        self._clocks: Any = StreamSynchronizations()
        self._tasks = 0
        self._gated: set[StreamKey] = set()

    def advance(self, stream: StreamKey, task: str, line: str) -> Moment:
        self._tasks += 1
        self._clocks.update_seq_num(stream, self._tasks)
        return Moment(stream, self._tasks, task, line)

    def precedes(self, earlier: Moment, stream: StreamKey) -> bool:
        """Whether it is over before anything that `stream` gets from now on."""
        return self._clocks.is_ordered_after(stream, earlier.number, earlier.stream)

    def is_finished(self, moment: Moment) -> bool:
        return moment.number <= self._clocks.host_sync_state.get(moment.stream, 0)

    def record(self, event: Any, stream: StreamKey) -> None:
        self._clocks.record_state(event, stream)

    def wait(self, event: Any, stream: StreamKey) -> None:
        self._clocks.stream_wait_for_event(stream, event)

    def finish_event(self, event: Any) -> None:
        self._clocks.all_streams_wait_for_event(event)

    def finish_stream(self, stream: StreamKey) -> None:
        self._clocks.all_streams_wait_for_stream(stream)

    def record_flag(self, stream: StreamKey) -> None:
        for waiter in (_FLAGS, *self._gated):
            self.follow(waiter, stream)

    def wait_for_flag(self, stream: StreamKey) -> None:
        self._gated.add(stream)
        self.follow(stream, _FLAGS)

    def follow(self, waiter: StreamKey, stream: StreamKey) -> None:
        self.record(None, stream)
        self.wait(None, waiter)
