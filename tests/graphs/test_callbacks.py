import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import anynpu
import torch_npu
from anynpu.native import core
from tests.device.waiting import keep_gpu_busy
from torch_npu import npu

PATIENCE = 30  # seconds; only a failing test waits that long


@pytest.fixture
def stream():
    stream = npu.Stream()
    npu._subscribe_report(stream)
    yield stream
    npu.synchronize()
    with contextlib.suppress(RuntimeError):  # the test has done it
        npu._unsubscribe_report(stream)


@pytest.fixture(params=[False, True], ids=["as it is", "lagging"])
def any_engine(request, monkeypatch):
    """An idle engine's snapshots need no thread, and the CPU is always idle."""
    if request.param:
        query = npu.Stream.query
        monkeypatch.setattr(npu.Stream, "query", lambda self: not core.in_task() and query(self))


@contextlib.contextmanager
def capturing(stream):
    graph = npu.NPUGraph()
    with npu.graph(graph, stream=stream):
        yield graph


def pinned(size=4):
    return torch.zeros(size).pin_memory()


def pointer(tensor):
    return "host_tensor_ptr", tensor.data_ptr(), tensor.nbytes, tuple(tensor.shape), tensor.dtype


def floats(buffer_spec):
    return buffer_spec[1].cast("f").tolist()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return condition()


def keep_engine_busy():
    """Gives a callback the chance to run early. The CPU finishes each task when it gets it."""
    if anynpu.engine_name() == "cuda":
        keep_gpu_busy(50_000_000)


def test_blocking_callback_runs_once_a_replay_on_one_background_thread(stream):
    calls, data = [], object()
    with capturing(stream) as graph:
        for launch in (npu._launch_host_func, torch_npu._C._launch_host_func):
            launch(stream, lambda given: calls.append((given, threading.get_ident())), data)
    npu.synchronize()
    assert calls == []
    for _ in range(3):
        graph.replay()
    npu.synchronize()
    assert calls == [calls[0]] * 6
    assert calls[0][0] is data and calls[0][1] != threading.get_ident()


@pytest.mark.usefixtures("any_engine")
def test_blocking_callback_holds_its_stream_and_nothing_else(stream):
    release, seen = threading.Event(), []
    host, other = pinned(), npu.Stream()
    npu._launch_host_func(stream, release.wait, PATIENCE)
    npu._launch_host_func_pending(stream, seen.append, ("behind",))
    with npu.stream(other):
        keep_engine_busy()
        host.copy_(torch.ones(4, device="npu"), non_blocking=True)
        npu._launch_host_func_pending(other, lambda s: seen.append(floats(s)), (pointer(host),))
    other.synchronize()
    assert seen == [[1] * 4] and not stream.query()
    release.set()
    stream.synchronize()
    assert seen == [[1] * 4, "behind"]


@pytest.mark.parametrize("captured", [False, True], ids=["eager", "captured"])
def test_callback_edits_host_memory_between_two_copies(stream, captured):
    x, host = torch.zeros(4, device="npu"), pinned()

    def slowly_double(tensor):
        doubled = tensor * 2
        time.sleep(0.01)
        tensor.copy_(doubled)

    def step():
        host.copy_(x.add_(1), non_blocking=True)
        npu._launch_host_func(stream, slowly_double, host)
        x.copy_(host, non_blocking=True)

    if captured:
        with capturing(stream) as graph:
            step()
        step = graph.replay
    npu.synchronize()
    with npu.stream(stream):
        for _ in range(3):
            keep_engine_busy()
            step()
        assert x.tolist() == [14] * 4


@pytest.mark.parametrize("wait", ["stream", "device", "event", "item", "copy", "operator"])
def test_no_wait_keeps_the_gil_from_a_callback(stream, wait):
    x, done = torch.ones(1, device="npu"), []
    waits = {
        "stream": stream.synchronize,
        "device": npu.synchronize,
        "event": lambda: stream.record_event().synchronize(),
        "item": x.item,
        "copy": x.cpu,
        "operator": x.nonzero,
    }
    npu._launch_host_func(stream, lambda _: done.append(time.sleep(0.02)), None)
    with npu.stream(stream):
        waits[wait]()
    assert done == [None]


def test_callback_can_use_another_stream(stream):
    x, other, sums = torch.zeros(4, device="npu"), npu.Stream(), []

    def on_other(_):
        with npu.stream(other):
            sums.append(x.mul_(2).sum().item())

    with capturing(stream) as graph:
        x.add_(1)
        npu._launch_host_func(stream, on_other, None)
        y = x + 100
    graph.replay()
    graph.replay()
    assert y.tolist() == [106] * 4 and sums == [8, 24]


def test_callback_runs_on_the_device_of_its_stream():
    stream, seen = npu.Stream(1), []
    npu._subscribe_report(stream)
    npu._launch_host_func(stream, lambda _: seen.append(npu.current_device()), None)
    stream.synchronize()
    npu._unsubscribe_report(stream)
    assert seen == [1]


def test_ten_thousand_callbacks_and_many_graphs_share_the_threads(stream):
    blocking, pending, graphs = [], [], []
    for numbers in [range(10_000)] + [[0]] * 20:
        with capturing(stream) as graph:
            for number in numbers:
                npu._launch_host_func(stream, blocking.append, number)
                npu._launch_host_func_pending(stream, pending.append, (number,))
        if not graphs:
            graph.replay()
            npu.synchronize()
            threads, next_stream = len(os.listdir("/proc/self/task")), npu.Stream().stream_id
        graphs.append(graph)
    for graph in graphs[1:]:
        graph.replay()
    npu.synchronize()
    assert blocking == pending == [*range(10_000), *[0] * 20]
    assert len(os.listdir("/proc/self/task")) <= threads
    assert npu.Stream().stream_id == next_stream % 32 + 1


def test_raising_callbacks_are_reported_and_the_rest_run(stream, monkeypatch):
    reports, ran = [], []
    monkeypatch.setattr(threading, "excepthook", lambda e: reports.append(("thread", e.exc_type)))
    monkeypatch.setattr(sys, "unraisablehook", lambda e: reports.append(("main", e.exc_type)))
    with capturing(stream) as graph:
        npu._launch_host_func(stream, int, "text")
        npu._launch_host_func(stream, sys.exit, 1)
        npu._launch_host_func(stream, ran.append, "blocking")
        npu._launch_host_func_pending(stream, divmod, (1, 0))
        npu._launch_host_func_pending(stream, ran.append, ("pending",))
    graph.replay()
    npu.synchronize()
    assert reports == [("thread", ValueError), ("thread", SystemExit), ("main", ZeroDivisionError)]
    assert ran == ["blocking", "pending"]


def test_interrupt_in_a_pending_callback_reaches_the_program(stream, monkeypatch, request):
    # A shell starts its background jobs with the signal ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupted():
        raise KeyboardInterrupt

    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    with pytest.raises(KeyboardInterrupt):
        npu._launch_host_func_pending(stream, interrupted, ())
        eventually(lambda: False)


def test_unsubscribing_frees_arguments_and_ends_replays(stream):
    data, calls = torch.zeros(1), []
    alive = weakref.ref(data)
    with capturing(stream) as graph:
        npu._launch_host_func(stream, lambda _: calls.append(time.sleep(0.01)), data)
        npu._launch_host_func(stream, lambda _: calls.append(None), data)
    del data
    graph.replay()
    npu._unsubscribe_report(stream)
    assert len(calls) == 2 and alive() is None
    assert eventually(lambda: all("host callbacks" not in t.name for t in threading.enumerate()))

    npu._subscribe_report(stream)
    with pytest.raises(RuntimeError, match=r"_unsubscribe_report has freed .*test_callbacks.py:\d"):
        graph.replay()
    npu._launch_host_func(stream, calls.append, "again")
    npu.synchronize()
    assert calls[2:] == ["again"]


def test_eager_callback_outlives_its_subscription(stream, hold):
    calls, gate = [], hold(stream)
    npu._launch_host_func(stream, calls.append, 1)
    npu._unsubscribe_report(stream)
    gate.open()
    stream.synchronize()
    assert calls == [1]


def test_arguments_go_with_their_graph(stream):
    data = torch.zeros(1)
    alive = weakref.ref(data)
    with capturing(stream) as graph:
        npu._launch_host_func(stream, id, data)
        npu._launch_host_func_pending(stream, id, (data,))
    del data
    gc.collect()
    assert alive() is not None
    graph.reset()
    assert alive() is None


def test_subscribing_inside_a_capture():
    stream, calls = npu.Stream(), []
    with capturing(stream) as graph:
        torch_npu._C._subscribe_report(stream)
        npu._launch_host_func(stream, calls.append, 1)
    graph.replay()
    npu.synchronize()
    torch_npu._C._unsubscribe_report(stream)
    assert calls == [1]


@pytest.mark.usefixtures("any_engine")
def test_each_replay_has_its_own_snapshot(stream, hold):
    x, host, seen = torch.zeros(4, device="npu"), pinned(), []
    with capturing(stream) as graph:
        host.copy_(x.add_(1), non_blocking=True)
        torch_npu._C._launch_host_func_pending(
            stream,
            lambda spec: seen.append((floats(spec), threading.get_ident())),
            (pointer(host),),
        )
    keep_engine_busy()
    gate = hold()
    for _ in range(50):
        graph.replay()
    assert seen == []
    opener = threading.Thread(target=gate.open)
    opener.start()
    opener.join()
    npu.synchronize()
    assert seen == [([n] * 4, threading.get_ident()) for n in range(1, 51)]


def test_snapshots_at_any_depth(stream):
    host, seen = torch.tensor([1.0, 2.0]), []
    spec, arrays = pointer(host), (np.zeros(3),) * 5
    hidden, empty = {"key": spec}, pointer(torch.empty(0))
    arguments = (spec, [7, (torch.Size([2]), [[spec]])], hidden, arrays, empty, list(spec))
    npu._launch_host_func_pending(stream, lambda *given: seen.extend(given), arguments)
    stream.synchronize()

    top, (seven, (size, [[deep]])), same, same_arrays, nothing, no_spec = seen
    for marker, view, shape, dtype in (top, deep):
        assert (marker, shape, dtype) == ("host_tensor_buffer", (2,), torch.float32)
        assert view.cast("f").tolist() == [1, 2]
        view[:4] = bytes(4)
    assert host.tolist() == [1, 2]
    assert seven == 7 and type(size) is tuple and type(seen[1]) is list
    assert same is hidden and same_arrays[0] is arrays[0]
    assert len(nothing[1]) == 0 and no_spec == list(spec)


def test_pending_callback_that_synchronizes_is_not_overtaken(stream, hold):
    order, gate = [], hold(stream)

    def slow(number):
        npu.synchronize()
        order.append(number)

    npu._launch_host_func_pending(stream, slow, (0,))
    npu._launch_host_func_pending(stream, order.append, (1,))
    gate.open()
    stream.synchronize()
    assert order == [0, 1]


def test_pending_callback_does_not_run_inside_a_task(stream, hold):
    other, x, finished = npu.Stream(), torch.zeros(1, device="npu"), []

    def on_other():
        with npu.stream(other):
            x.add_(1)
        finished.append(other.query())

    npu.synchronize()
    gate = hold(other)
    npu._launch_host_func_pending(stream, on_other, ())
    stream.synchronize()
    assert finished == [False] and x.item() == 0
    gate.open()
    other.synchronize()
    assert x.item() == 1


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_pending_callback_is_not_compiled_by_the_function_it_interrupts(stream):
    graphs, ran = [], []

    def launch():
        npu._launch_host_func_pending(stream, lambda x: ran.append(x.cos()), (torch.ones(1),))

    def backend(module, _inputs):
        graphs.append(module)
        return module

    @torch.compile(backend=backend)
    def interrupted(x):
        torch.compiler.disable(thread.start)()
        time.sleep(0.2)  # a graph break, with Dynamo watching for new frames
        return x.sin()

    for _ in range(2):
        thread = threading.Timer(0.05, launch)
        interrupted(torch.ones(1))
        thread.join()
    stream.synchronize()
    assert len(ran) == 2 and not any("cos" in graph.code for graph in graphs)


NOTHING = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(lambda _: 0)


@pytest.mark.usefixtures("any_engine")
@pytest.mark.parametrize("main_thread", ["synchronizes", "is busy"])
def test_nothing_is_lost_when_the_interpreters_queue_is_full(stream, hold, main_thread):
    x, host, seen = torch.zeros(4, device="npu"), pinned(), []
    with capturing(stream) as graph:
        host.copy_(x.add_(1), non_blocking=True)
        npu._launch_host_func_pending(stream, lambda s: seen.append(floats(s)[0]), (pointer(host),))
    gate, current, was_full = hold(), npu.current_stream(), []
    for _ in range(200):
        graph.replay()

    def fill_queue_and_open():
        time.sleep(0.1)  # until the main thread is blocked, and cannot empty it
        while ctypes.pythonapi.Py_AddPendingCall(NOTHING, None) == 0:
            pass
        was_full.append(not core.call_on_main_thread(tuple))
        gate.open()
        if main_thread == "is busy":
            current.synchronize()

    filler = threading.Thread(target=fill_queue_and_open)
    filler.start()
    if main_thread == "synchronizes":
        current.synchronize()
    else:
        filler.join()
        eventually(lambda: len(seen) == 200)
    delivered = seen[:]
    filler.join()
    assert was_full == [True] and delivered == list(range(1, 201))


def test_bad_launches_are_refused(stream):
    external = npu.ExternalStream(stream.npu_stream)
    for call, arguments in [
        (npu._subscribe_report, ()),
        (npu._unsubscribe_report, ()),
        (npu._launch_host_func, (print, 1)),
        (npu._launch_host_func_pending, (print, ())),
    ]:
        with pytest.raises(RuntimeError, match="does not support an ExternalStream"):
            call(external, *arguments)
    with pytest.raises(RuntimeError, match="Call _subscribe_report first"):
        npu._launch_host_func(npu.Stream(), print, 1)
    with pytest.raises(RuntimeError, match="is not subscribed"):
        npu._unsubscribe_report(npu.Stream())
    with pytest.raises(TypeError, match="fn must be callable"):
        npu._launch_host_func(stream, "print", 1)
    with pytest.raises(TypeError, match="must be a tuple of arguments, but got list"):
        npu._launch_host_func_pending(stream, print, [1])
    with capturing(stream):
        npu.graph_task_group_begin(stream)
        with pytest.raises(RuntimeError, match="only operators, but got print"):
            npu._launch_host_func(stream, print, 1)
        npu.graph_task_group_end(stream)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({2: -1}, ValueError, "nbytes .* but got -1"),
        ({2: 4.0}, TypeError, "nbytes .* but got 4.0"),
        ({1: "here"}, TypeError, "address .* but got 'here'"),
        ({1: 0}, ValueError, "cannot be read"),
        ({1: 64}, ValueError, "16 bytes at 0x40 cannot be read"),
        ({2: 2**60}, ValueError, "cannot be read"),
        ({2: 2**70}, ValueError, "cannot be read"),
    ],
)
def test_bad_snapshot_specs_are_refused_at_the_launch(stream, changes, error, message):
    host = pinned()
    spec = tuple(changes.get(position, part) for position, part in enumerate(pointer(host)))
    with pytest.raises(error, match=message):
        npu._launch_host_func_pending(stream, print, ([spec],))


def test_exit_runs_the_callbacks_that_are_due_and_leaves_the_rest(run_python):
    done = run_python(
        """
        import time, torch
        from torch_npu import npu

        stream, held, x = npu.Stream(), npu.Stream(), torch.zeros(4, device="npu")
        npu._subscribe_report(stream)
        npu._subscribe_report(held)
        graph = npu.NPUGraph()
        with npu.graph(graph, stream=stream):
            for number in range(20):
                x.add_(1)
                npu._launch_host_func(stream, time.sleep, 0.02)
                npu._launch_host_func_pending(stream, print, (number,))
        npu.ExternalEvent().wait(held)
        npu._launch_host_func(held, print, "never")
        npu._launch_host_func_pending(held, print, ("never",))
        with npu.stream(held):
            graph.replay()
        graph.replay()
        """
    )
    assert done.stdout.split() == [str(number) for number in range(20)]
    assert done.stderr == ""


def test_callback_that_never_returns_is_named_and_does_not_prevent_exit(run_python):
    done = run_python(
        """
        import threading
        from torch_npu import npu

        stream = npu.Stream()
        npu._subscribe_report(stream)
        npu._launch_host_func(stream, threading.Event().wait, None)
        try:
            stream.synchronize()
        except RuntimeError as error:
            print(error)
        """,
        ANYNPU_STALL_TIMEOUT=0.3,
        timeout=120,
    )
    assert "the host callback launched at <string>:7" in done.stdout and done.stderr == ""
