"""Streams and events. A held stream makes a missing wait show on both engines."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.device.waiting import keep_gpu_busy

gpu_only = pytest.mark.only_on("cuda", reason="a CPU stream finishes each task when it is given")


@pytest.fixture
def side():
    return torch.npu.Stream()


@pytest.fixture
def data():
    zeros = torch.zeros(4, device="npu")
    torch.npu.synchronize()
    return zeros


def open_soon(gate):
    threading.Timer(0.05, gate.open).start()


def by_event(waiter, stream):
    waiter.wait_event(stream.record_event())


def by_event_wait(waiter, stream):
    event = torch.npu.Event()
    event.record(stream)
    event.wait(waiter)


def by_generic_event(waiter, stream):
    event = torch.Event()
    event.record(stream)
    event.wait(waiter)


WAITS = [torch.npu.Stream.wait_stream, by_event, by_event_wait, by_generic_event]


def test_a_stream_context_selects_the_stream_and_its_device():
    outer, inner = torch.npu.Stream(0), torch.npu.Stream(1)
    with torch.npu.stream(outer):
        with torch.npu.stream(inner), torch.npu.stream(None):
            assert torch.npu.current_device() == 1
            assert (torch.npu.current_stream(), torch.npu.current_stream(0)) == (inner, outer)
        assert torch.npu.current_stream() == outer
        assert torch.npu.current_stream(1) == torch.npu.default_stream(1)
    with inner:
        assert torch.npu.current_stream() == inner
    assert torch.npu.current_stream() == torch.npu.default_stream(0)


def test_each_thread_has_its_own_current_stream(side):
    with torch.npu.stream(side), ThreadPoolExecutor(1) as thread:
        assert thread.submit(torch.npu.current_stream).result() == torch.npu.default_stream()


def test_streams_have_priorities_and_distinct_handles():
    normal, high = torch.npu.Stream(), torch.npu.Stream(priority=-3)
    assert (normal.priority, high.priority) == torch.npu.Stream.priority_range() == (0, -1)
    streams = {normal, high, torch.npu.default_stream(0), torch.npu.default_stream(1)}
    assert len({stream.npu_stream for stream in streams} - {0}) == 4
    assert torch.npu.current_stream() in streams


def test_only_npu_streams_are_accepted(side):
    for use in (torch.npu.stream, torch.npu.set_stream, side.wait_stream, torch.npu.Event().record):
        with pytest.raises(TypeError, match="Expected an npu stream"):
            use(torch.Stream("cpu"))


def test_without_a_wait_a_stream_overtakes_a_held_one(side, data, hold):
    gate = hold(side)
    with torch.npu.stream(side):
        data.fill_(1)
    assert data.tolist() == [0] * 4 and not side.query()
    gate.open()
    side.synchronize()
    assert data.tolist() == [1] * 4 and side.query()


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_orders_two_streams(wait, side, data, hold):
    gate = hold(side)
    with torch.npu.stream(side):
        data.fill_(1)
    wait(torch.npu.current_stream(), side)
    doubled = data * 2
    gate.open()
    assert doubled.tolist() == [2] * 4


@gpu_only
@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_orders_two_streams_on_the_hardware(wait, side, data):
    (data * 2).fill_(0)  # the first launch of a kernel may wait for the whole GPU
    torch.npu.synchronize()
    with torch.npu.stream(side):
        keep_gpu_busy()
        data.fill_(1)
    assert not side.query()
    wait(torch.npu.current_stream(), side)
    assert (data * 2).tolist() == [2] * 4


def test_a_wait_means_the_record_before_it(side, data, hold):
    event = torch.npu.Event()
    first = hold(side)
    with torch.npu.stream(side):
        data.fill_(1)
        event.record()
    event.wait()
    seen = data.clone()
    hold(side)
    event.record(side)
    first.open()
    assert seen.tolist() == [1] * 4 and not event.query()


@pytest.mark.parametrize(
    "wait",
    [
        lambda stream: stream.synchronize(),
        lambda stream: stream.record_event().synchronize(),
        lambda stream: torch.npu.synchronize(),
        lambda stream: torch.accelerator.synchronize(),
    ],
    ids=["stream", "event", "device", "accelerator"],
)
def test_the_host_waits_and_lets_other_threads_run(wait, side, data, hold):
    gate = hold(side)
    with torch.npu.stream(side):
        data.fill_(1)
    open_soon(gate)
    wait(side)
    assert data.tolist() == [1] * 4


@pytest.mark.parametrize(
    "read", [lambda t: t.sum().item(), lambda t: t.cpu().sum(), lambda t: len(t.nonzero())]
)
def test_reading_a_value_waits_for_the_stream(read, data, hold):
    gate = hold()
    data.fill_(1)
    open_soon(gate)
    assert read(data) == 4


def test_a_copy_between_devices_is_ordered_with_both_streams(data, hold):
    source_gate, target_gate = hold(), hold(torch.npu.current_stream(1))
    data.fill_(1)
    moved = data.to("npu:1")
    data.fill_(2)
    source_gate.open()
    target_gate.open()
    assert moved.tolist() == [1] * 4 and data.tolist() == [2] * 4


def test_backward_runs_on_the_stream_of_its_forward(side, data, hold):
    leaf, streams = data.requires_grad_(), []
    gate = hold(side)
    with torch.npu.stream(side):
        tripled = leaf * 3
        tripled.register_hook(lambda grad: streams.append(torch.npu.current_stream()))
        loss = tripled.sum()
    loss.backward()
    gradient = leaf.grad + 0
    gate.open()
    assert streams == [side] and gradient.tolist() == [3] * 4


def test_events_time_the_stream_and_not_the_calls(side, hold):
    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    start.record(side)
    start.synchronize()
    gate = hold(side)
    end.record(side)
    with pytest.raises(RuntimeError, match="must be completed"):
        start.elapsed_time(end)
    time.sleep(0.05)
    gate.open()
    end.synchronize()
    assert start.elapsed_time(end) >= 45


def test_an_event_that_was_never_recorded_is_complete():
    event = torch.npu.Event()
    event.wait()
    event.synchronize()
    assert event.query() and torch.npu.current_stream().record_event(event) is event


def test_misused_events_raise(side):
    timed, untimed = side.record_event(torch.npu.Event(enable_timing=True)), side.record_event()
    side.synchronize()
    with pytest.raises((RuntimeError, ValueError), match="enable_timing"):
        timed.elapsed_time(untimed)
    with pytest.raises((RuntimeError, ValueError), match="must be recorded"):
        timed.elapsed_time(torch.npu.Event(enable_timing=True))
    with pytest.raises(TypeError, match="Expected an npu event, but got int"):
        timed.elapsed_time(3)
    with pytest.raises(RuntimeError, match="npu:0 cannot be recorded on a stream of npu:1"):
        timed.record(torch.npu.Stream(1))
    with pytest.raises(NotImplementedError, match="interprocess"):
        torch.npu.Event(interprocess=True)


def test_queued_work_keeps_its_inputs_alive(side, hold):
    source = torch.ones(1024, device="npu")
    side.wait_stream(torch.npu.current_stream())
    gate = hold(side)
    with torch.npu.stream(side):
        total = source.sum()
    source.record_stream(side)
    address = source.data_ptr()
    del source
    assert torch.zeros(1024, device="npu").data_ptr() != address
    gate.open()
    side.synchronize()
    assert total.item() == 1024


@gpu_only
def test_record_stream_keeps_a_block_from_being_reused(side):
    torch.npu.empty_cache()
    source = torch.empty(64 << 20, dtype=torch.uint8, device="npu")
    with torch.npu.stream(side):
        keep_gpu_busy()
    source.record_stream(side)
    address = source.data_ptr()
    del source
    assert torch.empty(64 << 20, dtype=torch.uint8, device="npu").data_ptr() != address
    side.synchronize()


def test_a_relay_keeps_its_order_while_threads_open_the_gates(data, hold):
    streams = [torch.npu.Stream() for _ in range(3)]
    expected = 0
    with ThreadPoolExecutor(3) as threads:
        for step in range(300):
            stream = streams[step % 3]
            stream.wait_stream(streams[step % 3 - 1])
            threads.submit(hold(stream).open)
            with torch.npu.stream(stream):
                data.mul_(3).add_(step).remainder_(1009)
            expected = (expected * 3 + step) % 1009
        stream.synchronize()
    assert data.tolist() == [expected] * 4


def test_a_stall_names_its_gate_and_leaves_the_streams_usable(run_python):
    run_python(
        """
        import threading, time, pytest, torch, torch_npu
        from anynpu.native import core

        def keep_another_stream_moving():
            stream = torch.npu.Stream(1)
            while not finished.wait(0.01):
                gate = core.Gate("a busy gate")
                gate.hold(stream)
                gate.open()

        finished = threading.Event()
        neighbour = threading.Thread(target=keep_another_stream_moving, daemon=True)
        neighbour.start()
        side, count = torch.npu.Stream(), torch.zeros(1, device="npu")
        torch.npu.synchronize()
        waits = [count.item, torch.npu.synchronize, lambda: side.record_event().synchronize()]
        for done, wait in enumerate(waits):
            core.Gate("the forgotten gate").hold(side)
            with torch.npu.stream(side):
                count += 1
            torch.npu.current_stream().wait_stream(side)
            with pytest.raises(RuntimeError, match="the forgotten gate within 0.3 s"):
                wait()
            assert count.item() == done + 1

        # A task that takes longer than the timeout is progress, not a stall.
        gate = core.Gate("the opened gate")
        gate.hold(torch.npu.current_stream())
        core.Task(lambda _: time.sleep(0.7) or [], 0, allocate_outputs=lambda _: []).submit([])
        threading.Thread(target=gate.open).start()
        torch.npu.synchronize()

        finished.set()
        neighbour.join()
        core.Gate("a gate that is closed at exit").hold(torch.npu.current_stream())
        core.Task(lambda _: [], 0, allocate_outputs=lambda _: []).submit([count + 1])
        """,
        ANYNPU_STALL_TIMEOUT=0.3,
    )
