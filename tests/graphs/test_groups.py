import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

import torch_npu
from anynpu.native import core
from torch_npu import npu


def filled(value, size=4):
    return torch.full((size,), float(value), device="npu")


def grouped(function):
    stream = npu.current_stream()
    npu.graph_task_group_begin(stream)
    function()
    return npu.graph_task_group_end(stream)


@contextmanager
def updating(stream, handle):
    with npu.stream(stream):
        npu.graph_task_update_begin(stream, handle)
        yield
        npu.graph_task_update_end(stream)


class Layers:
    """x = (x + amount) * 2 three times, with each addition in a group behind a gate."""

    def __init__(self, gated=True):
        self.x, self.one = filled(0), filled(1)
        self.graph, self.updates = npu.NPUGraph(), npu.Stream()
        self.groups = []
        with npu.graph(self.graph):
            x = self.x
            for _ in range(3):
                gate, out = npu.ExternalEvent(), torch.empty_like(x)
                if gated:
                    gate.wait()
                    gate.reset()
                handle = grouped(lambda x=x, out=out: torch.add(x, self.one, out=out))
                weak = map(torch_npu._C._weak_ref_tensor, (x, out))
                self.groups.append((gate, handle, *weak))
                x = self.between_layers(out)
        self.y = x

    def between_layers(self, x):
        return x * 2

    def update(self, amount, one=None, layers=slice(None)):
        for gate, handle, x, out in self.groups[layers]:
            with updating(self.updates, handle):
                torch.add(x, self.one if one is None else one, alpha=amount, out=out)
            gate.record(self.updates)

    @staticmethod
    def expected(x, amount):
        return [8 * x + 14 * amount] * 4


@pytest.fixture
def layers():
    return Layers()


def replay_first(layers, amount):
    npu.current_stream().synchronize()
    layers.graph.replay()
    layers.update(amount)


def replay_first_with_no_wait(layers, amount):
    layers.graph.replay()
    layers.update(amount)


def updates_follow_the_inputs(layers, amount):
    layers.updates.wait_stream(npu.current_stream())
    layers.graph.replay()
    layers.update(amount)


def updates_first(layers, amount):
    npu.current_stream().synchronize()
    layers.update(amount)
    layers.graph.replay()


def replay_waits_for_the_updates(layers, amount):
    npu.current_stream().synchronize()
    layers.update(amount)
    npu.current_stream().wait_stream(layers.updates)
    layers.graph.replay()


def updates_wait_for_the_replay(layers, amount):
    layers.update(amount)
    layers.graph.replay()
    layers.updates.wait_stream(npu.current_stream())


def updates_on_a_second_thread(layers, amount):
    with ThreadPoolExecutor(1) as thread:
        updated = thread.submit(layers.update, amount)
        layers.graph.replay()
        npu.current_stream().synchronize()
        updated.result()


ORDERS = [
    replay_first,
    replay_first_with_no_wait,
    updates_follow_the_inputs,
    updates_first,
    replay_waits_for_the_updates,
    updates_wait_for_the_replay,
    updates_on_a_second_thread,
]


def check_steps(layers, step, amounts, before_each=lambda: None):
    results = []
    for amount in amounts:
        before_each()
        layers.x.fill_(-amount)
        step(layers, amount)
        results.append(layers.y.clone())
    assert [y.tolist() for y in results] == [layers.expected(-n, n) for n in amounts]


@pytest.mark.parametrize("step", ORDERS)
def test_each_replay_sees_its_own_update(layers, step):
    check_steps(layers, step, range(2, 12))


@pytest.fixture
def delay(hold):
    """Lets the host run ahead of a stream, so that a missing gate or wait shows."""
    return lambda stream: threading.Timer(0.03, hold(stream).open).start()


@pytest.mark.parametrize("step", ORDERS)
def test_a_replay_does_not_overtake_late_updates(layers, step, delay):
    check_steps(layers, step, (2, 3, 4), lambda: delay(layers.updates))


# With no wait, nothing keeps the next update away from a replay that has not started.
@pytest.mark.parametrize("step", [each for each in ORDERS if each is not replay_first_with_no_wait])
def test_updates_do_not_overtake_a_late_replay(layers, step, delay):
    check_steps(layers, step, (2, 3, 4), lambda: delay(npu.current_stream()))


def test_a_wait_for_the_update_stream_can_stand_in_for_the_gates(delay):
    layers = Layers(gated=False)
    check_steps(layers, replay_waits_for_the_updates, (2, 3, 4), lambda: delay(layers.updates))


def test_a_stalled_replay_holds_its_stream_and_no_other(layers):
    layers.graph.replay()
    later = layers.y + 1
    layers.update(5, layers=slice(2))
    assert not npu.current_stream().query()
    with npu.stream(layers.updates):
        assert (filled(2) * 3).tolist() == [6] * 4
        npu.empty_cache()
    layers.update(5, layers=slice(2, None))
    assert (later - 1).tolist() == layers.expected(0, 5)


def test_a_replay_queues_behind_a_stalled_one(layers):
    draft = Layers()
    draft.updates = layers.updates
    layers.graph.replay()
    draft.x.copy_(layers.y)
    draft.graph.replay()
    draft.update(3)
    layers.update(2)
    assert draft.y.tolist() == layers.expected(28, 3)


def test_an_update_takes_effect_in_the_order_of_its_stream():
    x, out, graph, side = filled(1), filled(0), npu.NPUGraph(), npu.Stream()
    with npu.graph(graph):
        handle = grouped(lambda: torch.mul(x, 2, out=out))
    gate = core.Gate("the test's gate")
    gate.hold(side)
    with updating(side, handle):
        torch.mul(x, 3, out=out)
    graph.replay()
    assert out.tolist() == [2] * 4
    gate.open()
    assert out.tolist() == [2] * 4
    for _ in range(2):
        out.zero_()
        graph.replay()
        assert out.tolist() == [3] * 4


def keep_busy():
    """Enough work that a GPU is still at it when the host's next few calls have been made."""
    busy = torch.ones((4096, 4096) if npu.get_device_name().count("NVIDIA") else (8, 8)).npu()
    for _ in range(20):
        busy @ busy


def test_a_record_follows_the_work_of_its_stream(layers):
    one = filled(0)
    replay_first(layers, 1)
    npu.synchronize()
    layers.graph.replay()
    with npu.stream(layers.updates):
        keep_busy()
        one.fill_(1)
    layers.update(4, one)
    assert layers.y.tolist() == layers.expected(0, 4)


def test_an_update_spares_a_replay_that_is_still_running(layers):
    replay_first(layers, 1)
    keep_busy()
    results = []
    for amount in (2, 3, 4):
        layers.graph.replay()
        with npu.stream(layers.updates):
            one = filled(amount)  # dropped at once, and replaced by the next update
        layers.update(1, one)
        results.append(layers.y.clone())
    assert [y.tolist() for y in results] == [layers.expected(0, n) for n in (2, 3, 4)]


def test_an_update_replaces_shapes_and_lists():
    graph, side = npu.NPUGraph(), npu.Stream()
    x, out = torch.randn(4, 8, device="npu"), filled(0, 8)
    with npu.graph(graph):
        handle = grouped(lambda: torch.sum(x, [0], out=out))
    for shape, dims in [
        ((3, 5), [1]),
        ((1 << 12, 1 << 8, 2), [0, 1]),
        ((0, 2), [0]),
        ((4, 8), [0]),
    ]:
        x = torch.rand(shape, device="npu")
        expected = x.sum(dims)
        out = torch.full_like(expected, -1)
        npu.synchronize()
        with updating(side, handle):
            torch.sum(x, dims, out=out)
        assert out.eq(-1).all()
        graph.replay()
        assert_close(out, expected)


def test_an_update_with_new_results_and_temporaries():
    a, b, graph, side = (
        torch.randn(16, 16).npu(),
        torch.randn(16, 16).npu(),
        npu.NPUGraph(),
        npu.Stream(),
    )
    with npu.graph(graph):
        kept = a + 1
        handle = grouped(lambda: (a @ a).logsumexp(0))
        doubled = kept * 2
        del kept
    with updating(side, handle):
        y = (b @ b).logsumexp(0)
    graph.replay()
    assert_close((y, doubled), ((b @ b).logsumexp(0), (a + 1) * 2))


def test_an_update_of_a_kernel_that_pins_a_table():
    graph, side, parts = npu.NPUGraph(), npu.Stream(), [filled(0, 1), filled(0, 3)]
    sources = [filled(value) for value in range(3)]
    with npu.graph(graph):
        handle = grouped(lambda: torch.split_with_sizes_copy(sources[0], [1, 3], out=parts))
    for source in sources[1:]:
        with updating(side, handle):
            torch.split_with_sizes_copy(source, [1, 3], out=parts)
        npu.current_stream().wait_stream(side)
        graph.replay()
        assert_close(torch.cat(parts).cpu().pin_memory(), source.cpu())


def test_a_random_group():
    out, graph, side = filled(0, 64), npu.NPUGraph(), npu.Stream()
    with npu.graph(graph):
        torch.rand(4, device="npu")
        handle = grouped(lambda: out.uniform_(0, 1))
    with updating(side, handle):
        out.uniform_(5, 6)
    torch.manual_seed(1)
    graph.replay()
    torch.manual_seed(1)
    torch.rand(4, device="npu")
    assert torch.equal(out, torch.empty_like(out).uniform_(5, 6))


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x, out: None,
        lambda x, out: torch.sub(x, 5, out=out),
        lambda x, out: torch.mul(x, 5, out=out).mul_(2),
    ],
    ids=["fewer", "other", "more"],
)
def test_a_mismatch_leaves_the_group_as_it_was(wrong):
    x, out, graph, side = filled(1), filled(0), npu.NPUGraph(), npu.Stream()
    with npu.graph(graph):
        handle = grouped(lambda: torch.mul(x, 2, out=out))
    with (
        pytest.raises(RuntimeError, match=r"same number and kind.*aten::mul"),
        updating(side, handle),
    ):
        wrong(x, out)
    graph.replay()
    assert out.tolist() == [2] * 4
    with updating(side, handle):
        torch.mul(x.view(2, 2), 3, out=out.view(2, 2))
        torch.empty(4, device="npu")
    graph.replay()
    assert out.tolist() == [3] * 4


def test_copies_cannot_be_replaced():
    x, out, graph = filled(1), filled(0), npu.NPUGraph()
    with npu.graph(graph):
        handle = grouped(lambda: out.copy_(x))
    with pytest.raises(RuntimeError, match="not copies"), updating(npu.Stream(), handle):
        out.copy_(x)


def test_misplaced_calls():
    x, graph, side, other = filled(1), npu.NPUGraph(), npu.Stream(), npu.Stream()

    def refused(message, call, *arguments):
        with pytest.raises(RuntimeError, match=message):
            call(*arguments)

    refused("must be capturing", npu.graph_task_group_begin, side)
    with npu.graph(graph):
        main = npu.current_stream()
        other.wait_stream(main)
        refused("no task group is open", npu.graph_task_group_end, main)
        npu.graph_task_group_begin(main)
        refused("cannot nest", npu.graph_task_group_begin, main)
        refused("only operators", npu.ExternalEvent().wait)
        refused("began on another stream", npu.graph_task_group_end, other)
        with npu.stream(other):
            refused("another stream", x.neg_)
        x.neg_()
        handle = npu.graph_task_group_end(main)
        refused("must not be capturing", npu.graph_task_update_begin, main, handle)
        refused("still being captured", npu.graph_task_update_begin, side, handle)
    assert isinstance(handle, torch_npu._C._NPUTaskGroupHandle)
    refused("no update is open", npu.graph_task_update_end, side)
    with updating(side, handle):
        refused("open already", npu.graph_task_update_begin, other, handle)
        refused("updating a task group", side.synchronize)
        refused("capturing or updating", graph.replay)
        x.neg_()
    graph.reset()
    refused("has been reset", npu.graph_task_update_begin, side, handle)
    with pytest.raises(RuntimeError, match="inside a task group"), npu.graph(graph):
        npu.graph_task_group_begin(npu.current_stream())


def test_an_eager_wait_may_come_first_and_sets_do_not_accumulate():
    event, side, x = npu.ExternalEvent(), npu.Stream(), filled(0)
    event.record()
    event.record()
    event.wait(side)
    side.synchronize()
    with pytest.raises(RuntimeError, match="cannot be associated with multiple wait"):
        event.wait(side)

    event, graph = npu.ExternalEvent(), npu.NPUGraph()
    with npu.graph(graph):
        event.wait()
        x += 1
    event.record()
    event.record()
    with npu.stream(side):
        graph.replay()
        side.synchronize()
        graph.replay()
    assert x.tolist() == [1] * 4
    event.record()
    side.synchronize()
    assert x.tolist() == [2] * 4


def test_a_graph_opens_a_gate():
    event, side, graph, x = npu.ExternalEvent(), npu.Stream(), npu.NPUGraph(), filled(0)
    with npu.graph(graph):
        x += 1
        event.record()
    with npu.stream(side):
        event.wait()
        y = x * 10
    assert not side.query()
    graph.replay()
    side.synchronize()
    assert y.tolist() == [10] * 4


def test_a_gate_between_two_streams_of_a_capture():
    event, side, graph, x = npu.ExternalEvent(), npu.Stream(), npu.NPUGraph(), filled(1)
    with npu.graph(graph):
        side.wait_stream(npu.current_stream())
        with npu.stream(side):
            a = x + 1
            before_the_gate = side.record_event()
        event.wait()
        with npu.stream(side):
            b = a * 3
        npu.current_stream().wait_event(before_the_gate)
        c = a * 5
        npu.current_stream().wait_stream(side)
        y = b + c
    x.fill_(2)
    graph.replay()
    assert not npu.current_stream().query()
    event.record(npu.Stream())
    assert y.tolist() == [24] * 4


def test_a_record_that_could_never_reach_an_earlier_wait_is_refused():
    event, side, graph = npu.ExternalEvent(), npu.Stream(), npu.NPUGraph()
    message = r"wait was captured at .*test_groups.py.*capture the record first"
    with pytest.raises(RuntimeError, match=message), npu.graph(graph):
        side.wait_stream(npu.current_stream())
        event.wait()
        event.record(side)


@pytest.mark.parametrize("link", ["one stream", "an event", "outside the graph"])
def test_a_record_that_follows_a_wait_is_for_the_next_replay(link):
    event, there, back = (npu.ExternalEvent() for _ in range(3))
    side, relay, graph, x = npu.Stream(), npu.Stream(), npu.NPUGraph(), filled(0)
    with npu.graph(graph):
        main = npu.current_stream()
        side.wait_stream(main)
        event.wait()
        x += 1
        if link == "an event":
            side.wait_stream(main)
        if link == "outside the graph":
            there.record()
            back.wait(side)
        event.record(main if link == "one stream" else side)
        main.wait_stream(side)
    for first in (True, False):
        graph.replay()
        if link == "outside the graph":
            back.record(relay)
        if first:
            assert not npu.current_stream().query()
            event.record(relay)
    assert x.tolist() == [2] * 4


@pytest.mark.only_on("cpu", reason="a bad index ends a CUDA context")
@pytest.mark.parametrize("step", [replay_first, updates_first])
def test_a_replay_that_fails_still_takes_its_records(step):
    class Failing(Layers):
        def between_layers(self, x):
            return x[index] * 2

    index = torch.arange(4, device="npu")
    layers = Failing()
    index += 4
    with pytest.raises(IndexError, match="out of bounds"):
        check_steps(layers, step, [2])
    index -= 4
    check_steps(layers, replay_first, (3, 4))


def test_an_event_belongs_to_its_device():
    with pytest.raises(RuntimeError, match="npu:0 cannot be recorded on a stream of npu:1"):
        npu.ExternalEvent().record(npu.Stream(1))


def test_a_gate_that_nobody_opens(run_python):
    program = """
        import os, torch, torch_npu
        x, graph = torch.zeros(1, device="npu"), torch.npu.NPUGraph()
        gates = [torch.npu.ExternalEvent() for _ in range(3)]
        with torch.npu.graph(graph):
            for gate in gates:
                gate.wait()  # line 7
                x += 1
        for blocking in "01":
            os.environ["ASCEND_LAUNCH_BLOCKING"] = blocking
            try:
                graph.replay()
                print("returned")
                x.item()
            except RuntimeError as error:
                print(error)
        for gate in gates:
            gate.record()
        graph.replay()
        print(x.item())
    """
    returned, *errors, total = run_python(program, ANYNPU_STALL_TIMEOUT=0.2).stdout.splitlines()
    assert (returned, len(errors), total) == ("returned", 2, "3.0")
    assert all("ExternalEvent 1" in error and "<string>:7" in error for error in errors)
