"""`Task.submit`, by which work that bypasses the dispatcher enters a stream."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from anynpu.native import core


def like_first(inputs):
    return [torch.empty_like(inputs[0])]


def nothing(inputs):
    return []


def fail(inputs):
    raise KeyError("from the task")


@pytest.fixture
def ones():
    tensor = torch.ones(3, device="npu")
    torch.npu.synchronize()
    return tensor


def test_a_task_sees_engine_tensors_and_gives_npu_tensors(ones, plain):
    def run(inputs):
        tensor, factor = inputs
        assert tensor.device.type == plain.type and tensor.data_ptr() == ones.data_ptr()
        return [tensor * factor, "label", tensor + 1, tensor.cpu() + 2]

    task = core.Task(run, device=0, output_devices=[0, 1, core.ON_HOST])
    scaled, label, elsewhere, on_host = task.submit([ones, 5])
    assert [str(t.device) for t in (scaled, elsewhere, on_host)] == ["npu:0", "npu:1", "cpu"]
    assert [t[0].item() for t in (scaled, elsewhere, on_host)] == [5, 2, 3] and label == "label"


def test_a_task_keeps_its_place_on_a_held_stream(ones, hold):
    ran = []

    def run(inputs):
        ran.append(True)
        return [inputs[0].add_(1) * inputs[1]]

    gate = hold()
    factor = torch.tensor(10.0)
    ones.mul_(2)
    (result,) = core.Task(run, 0, writes=[0], allocate_outputs=like_first).submit([ones, factor])
    ones.neg_()
    factor.zero_()
    assert not ran
    gate.open()
    assert result.tolist() == [30] * 3 and ones.tolist() == [-3] * 3


@pytest.mark.parametrize("allocate_outputs", [None, lambda inputs: None])
def test_a_task_with_unknown_outputs_waits_for_a_held_stream(allocate_outputs, ones, hold):
    threading.Timer(0.05, hold().open).start()
    ones[0].zero_()
    task = core.Task(lambda inputs: [inputs[0].nonzero()], 0, allocate_outputs=allocate_outputs)
    assert task.submit([ones])[0].tolist() == [[1], [2]]


def test_a_queued_task_has_its_submitters_state_on_any_thread(hold):
    seen = []

    def run(inputs):
        seen.append((torch.npu.current_stream(), torch.is_grad_enabled()))
        return []

    stream = torch.npu.Stream(1)
    gate = hold(stream)
    with torch.npu.stream(stream), torch.no_grad():
        core.Task(run, 1, allocate_outputs=nothing).submit([])
    with ThreadPoolExecutor(1) as thread:
        thread.submit(gate.open).result()
        thread.submit(run, []).result()
    assert seen == [(stream, False), (torch.npu.default_stream(0), True)]


def test_npu_operators_inside_a_queued_task_run_at_once(ones, hold):
    def run(inputs):
        return core.call_on_npu(lambda tensors: [tensors[0] * 2], inputs, [0])

    first = hold()
    (doubled,) = core.Task(run, 0, allocate_outputs=like_first).submit([ones])
    second = hold()
    first.open()
    second.open()
    assert doubled.tolist() == [2] * 3


def test_a_failure_on_a_free_stream_is_raised_at_once(ones):
    with pytest.raises(KeyError, match="from the task"):
        core.Task(fail, 0).submit([ones])
    assert ones.tolist() == [1] * 3


@pytest.mark.parametrize(
    "wait",
    [
        lambda result: result.cpu(),
        lambda result: result.sum().item(),
        lambda result: result.to("npu:1").cpu(),
        lambda result: torch.npu.synchronize(),
        lambda result: torch.npu.current_stream().query(),
        lambda result: torch.npu.current_stream().record_event().synchronize(),
    ],
    ids=["cpu", "item", "other device", "synchronize", "query", "event"],
)
def test_a_queued_failure_is_raised_once_by_the_next_wait(wait, ones, hold):
    gate = hold()
    for _ in range(2):
        (result,) = core.Task(fail, 0, allocate_outputs=like_first).submit([ones])
    gate.open()
    with pytest.raises(KeyError, match="from the task"):
        wait(result)
    assert (ones + 1).tolist() == [2] * 3


def test_a_queued_failure_does_not_wait_for_another_held_stream(ones, hold):
    side, gate = torch.npu.Stream(), hold()
    hold(side)
    core.Task(fail, 0, allocate_outputs=like_first).submit([ones])
    gate.open()
    with pytest.raises(KeyError, match="from the task"):
        torch.npu.synchronize()
    assert not side.query()


@pytest.mark.parametrize("length", [0, 1])
def test_a_result_of_another_shape_than_promised_is_an_error(length, ones, hold):
    gate = hold()
    core.Task(lambda inputs: [inputs[0][:length]], 0, allocate_outputs=like_first).submit([ones])
    gate.open()
    with pytest.raises(RuntimeError, match=rf"shape \[3\], but gave \[{length}\]"):
        torch.npu.synchronize()


def test_a_task_that_waits_for_its_own_future_raises(hold):
    event = torch.npu.Event()
    gate = hold()
    core.Task(lambda _: event.synchronize() or [], 0, allocate_outputs=nothing).submit([])
    event.record()
    gate.open()
    with pytest.raises(RuntimeError, match="queued behind it"):
        torch.npu.synchronize()
