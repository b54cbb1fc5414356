"""Python functions that run in stream order: once if launched eagerly, or once in each replay.

A callback's step holds its stream behind a gate, and leaves a worker to wait for the engine, do the
host's part and open the gate. So no caller waits, and a stream's callbacks cannot overtake one
another.
"""

import atexit
import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from anynpu.device import streams
from anynpu.graphs import snapshots, source
from anynpu.graphs.workers import Job, Outstanding, Worker, call_and_report
from anynpu.native import core

_RETRY_SECONDS = 0.001

_holding_streams = Outstanding()
_blocking_worker = Worker("anynpu host callbacks", _holding_streams)
# Each has a thread of its own, since a blocking callback and a retry may take any time.
_snapshot_worker = Worker("anynpu snapshots", _holding_streams)
_retry_worker = Worker("anynpu pending calls", Outstanding())
_retrying = threading.Lock()


class _Subscription:
    def __init__(self) -> None:
        self.captured: weakref.WeakSet[_BlockingStep] = weakref.WeakSet()
        self.under_way = Outstanding()


_subscriptions: dict[int, _Subscription] = {}


class _BlockingStep:
    def __init__(self, call: Job, subscription: _Subscription) -> None:
        self.call: Job | None = call
        self._under_way = subscription.under_way
        self._name = f"the host callback launched at {source.caller()}"

    def __call__(self) -> "core.Gate":
        call = self.call
        if call is None:
            raise RuntimeError(
                f"This NPU graph can no longer be replayed: _unsubscribe_report has freed "
                f"{self._name}. Subscribe the stream again, and capture a new graph."
            )
        self._under_way.begin()
        gate = _hold_for(call, _blocking_worker, self._name)
        # By then the rest of a replay has reached its next callback.
        _blocking_worker.submit(self._under_way.end)
        return gate


def register() -> None:
    """Exit handlers run last to first, so the program's own can still launch callbacks."""
    atexit.register(_finish_due_callbacks)


def in_callback() -> bool:
    return _blocking_worker.is_current_thread()


def subscribe_report(stream: torch.Stream) -> None:
    """Lets `stream` take blocking callbacks. One thread serves every stream."""
    handle = core.stream_handle(streams.own_or_current(stream, "_subscribe_report"))
    _subscriptions.setdefault(handle, _Subscription())
    _blocking_worker.start()


def unsubscribe_report(stream: torch.Stream) -> None:
    """Waits for the callbacks under way, then frees those that graphs captured on `stream`."""
    stream = streams.own_or_current(stream, "_unsubscribe_report")
    subscription = _subscription_of(stream, "_unsubscribe_report")
    del _subscriptions[core.stream_handle(stream)]
    if not _blocking_worker.is_current_thread():
        subscription.under_way.wait()
    for step in list(subscription.captured):
        step.call = None
    if not _subscriptions:
        _blocking_worker.stop()


def launch_host_func(stream: torch.Stream, fn: Callable[[Any], object], user_data: Any) -> None:
    """Calls `fn(user_data)` on a background thread. The stream is held until it returns."""
    stream = streams.own_or_current(stream, "_launch_host_func")
    _check_callable(fn, "_launch_host_func")
    subscription = _subscription_of(stream, "_launch_host_func")
    step = _BlockingStep(functools.partial(fn, user_data), subscription)
    with streams.stream(stream):
        if streams.is_current_stream_capturing():
            subscription.captured.add(step)
    core.launch_host_step(stream, step, _name_of(fn))


def launch_host_func_pending(
    stream: torch.Stream, fn: Callable[..., object], user_data: tuple[Any, ...]
) -> None:
    """Calls `fn(*user_data)` on the main thread, when that next runs Python code.

    Each `("host_tensor_ptr", address, nbytes, shape, dtype)` in `user_data` arrives as
    `("host_tensor_buffer", memoryview, shape, dtype)`, with the bytes that were at the address when
    the stream got there. The stream is held only while they are copied.
    """
    stream = streams.own_or_current(stream, "_launch_host_func_pending")
    _check_callable(fn, "_launch_host_func_pending")
    if not isinstance(user_data, tuple):
        raise TypeError(
            f"_launch_host_func_pending: user_data must be a tuple of arguments, but got "
            f"{type(user_data).__name__}"
        )
    launch_pending(stream, fn, user_data, _name_of(fn))


def launch_pending(
    stream: torch.Stream, fn: Callable[..., object], arguments: tuple[Any, ...], name: str
) -> None:
    planned = snapshots.plan(arguments)
    gate_name = f"the snapshot for the callback launched at {source.caller()}"

    def snapshot() -> None:
        call_on_main_thread(functools.partial(fn, *snapshots.take(planned)))

    def step() -> "core.Gate | None":
        if not streams.current_stream().query():
            return _hold_for(snapshot, _snapshot_worker, gate_name)
        snapshot()
        return None

    _snapshot_worker.start()  # no thread can start once the interpreter is exiting
    core.launch_host_step(stream, step, name)


def call_on_main_thread(call: Job) -> None:
    """Calls are made in order. What one raises goes to `sys.unraisablehook`."""
    if not core.call_on_main_thread(call) and _retrying.acquire(blocking=False):
        _retry_worker.submit(_retry_scheduling)


def _retry_scheduling() -> None:
    """The interpreter's queue was full, and it does not say when there is room."""
    _retrying.release()
    while not core.schedule_main_thread_calls():
        time.sleep(_RETRY_SECONDS)


def _hold_for(call: Job, worker: Worker, name: str) -> "core.Gate":
    """A gate for the current stream, which opens after its work so far and then `call`."""
    stream, gate = streams.current_stream(), core.Gate(name)

    def call_in_turn() -> None:
        core.set_device(stream.device_index)
        core.wait_for_engine(stream)
        call()

    def job() -> None:
        call_and_report(call_in_turn)  # whoever waits for the stream finds the report made
        gate.open()

    worker.submit(job)
    return gate


def _finish_due_callbacks() -> None:
    """Those behind a gate that nobody opens are not due."""
    if core.is_in_bad_fork():
        return
    _holding_streams.wait()
    while core.run_main_thread_calls():
        _holding_streams.wait()


def _subscription_of(stream: torch.Stream, call: str) -> _Subscription:
    subscription = _subscriptions.get(core.stream_handle(stream))
    if subscription is None:
        raise RuntimeError(f"{call}: {stream!r} is not subscribed. Call _subscribe_report first.")
    return subscription


def _check_callable(fn: object, call: str) -> None:
    if not callable(fn):
        raise TypeError(f"{call}: fn must be callable, but got {fn!r}")


def _name_of(fn: object) -> str:
    return getattr(fn, "__qualname__", type(fn).__qualname__)
