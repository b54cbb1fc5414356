"""Errors that only a kernel can see reach the thread that launched it, once."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from anynpu.device import faults
from anynpu.engines.cuda.faults import report
from anynpu.native import core
from tests.device.waiting import keep_gpu_busy, poll
from tests.ops.crosscompile import compiling_for
from tests.ops.interpreted import interpret  # noqa: F401

MESSAGE = "lookup: index {value} is out of range for {limit} rows"
REPORTED = "lookup: index 9 is out of range for 4 rows"


@triton.jit
def _inspect(indices, slot, rows, COUNT: tl.constexpr):
    index = tl.load(indices if COUNT == 1 else indices + tl.arange(0, COUNT))
    report(slot, index >= rows, index, rows)


@pytest.fixture
def launch(request, plain):
    if plain.type == "cpu":
        request.getfixturevalue("interpret")

    def run(inputs):
        indices, message = inputs
        _inspect[1,](indices, faults.slot(message), 4, len(indices))
        return []

    task = core.Task(run, 0, allocate_outputs=lambda _: [])
    return lambda indices, message=MESSAGE: task.submit([indices, message])


def npu(*indices):
    return torch.tensor(indices, dtype=torch.int32, device="npu")


def lookup(table, indices):
    faults.check(indices >= len(table), indices, table.size(0), MESSAGE)
    return table[indices.clamp(max=table.size(0) - 1)]


WAITS = {
    "device": lambda _: torch.npu.synchronize(),
    "stream": lambda _: torch.npu.current_stream().synchronize(),
    "event": lambda _: torch.npu.current_stream().record_event().synchronize(),
    "item": lambda x: x[0].item(),
    "equal": lambda x: torch.equal(x, x.clone()),
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
@pytest.mark.parametrize("values", [(9,), (0, 3, 9, 1)], ids=["scalar", "block"])
def test_the_next_wait_raises_once(launch, wait, values):
    indices = npu(*values)
    launch(indices.clamp(max=3))
    wait(indices)
    launch(indices)
    with pytest.raises(RuntimeError, match=REPORTED):
        wait(indices)
    wait(indices)


@pytest.mark.parametrize("names", ["abc", "cba", "bca"])
def test_of_several_the_first_is_raised(launch, names):
    """The others may be its consequences."""
    indices = npu(9)
    for name in names:
        launch(indices, f"{name}: {MESSAGE}")
    with pytest.raises(RuntimeError, match=f"{names[0]}: {REPORTED}"):
        torch.npu.synchronize()
    torch.npu.synchronize()


POLLS = {
    "stream query": lambda _: poll(torch.npu.current_stream()),
    "event query": lambda _: poll(torch.npu.current_stream().record_event()),
}


@pytest.mark.only_on("cuda", reason="only a GPU is still at work when the host starts to wait")
@pytest.mark.parametrize("wait", (WAITS | POLLS).values(), ids=WAITS | POLLS)
def test_a_wait_outlasts_the_first_fault_and_leaves_none(launch, wait):
    indices = npu(9)
    wait(indices)
    launch(indices, f"early: {MESSAGE}")
    torch.cuda.synchronize()  # it is in its slot now, and npu has not looked
    keep_gpu_busy()
    launch(indices, f"late: {MESSAGE}")
    with pytest.raises(RuntimeError, match=f"early: {REPORTED}"):
        wait(indices)
    torch.npu.synchronize()


@pytest.mark.parametrize("is_replayed", [False, True])
def test_another_thread_does_not_take_it(launch, is_replayed):
    indices = npu(0, 0)
    launch(indices)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        launch(indices)
    indices.fill_(9)
    graph.replay() if is_replayed else launch(indices)
    with ThreadPoolExecutor(1) as other:
        assert REPORTED in str(other.submit(torch.npu.synchronize).exception())
        other.submit(torch.npu.synchronize).result()
    with pytest.raises(RuntimeError, match=REPORTED):
        indices.cpu()
    indices.cpu()


def _replayed(function, is_fused=False):
    def run(*inputs):
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            result = function(*inputs)
        if is_fused:
            graph.super_kernel_optimize()
        graph.replay()
        return result

    return run


FORMS = {
    "eager": lambda function: function,
    "captured": _replayed,
    "fused": lambda function: _replayed(function, is_fused=True),
    "compiled": lambda function: torch.compile(function, fullgraph=True, dynamic=True),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_definition_reports(form):
    run, table = form(lookup), torch.arange(4.0, device="npu")
    assert run(table, npu(3, 0, 1)).tolist() == [3, 0, 1]
    with pytest.raises(RuntimeError, match=REPORTED):
        run(table, npu(3, 9, 1)).cpu()
    assert run(table, npu(2, 2, 1)).tolist() == [2, 2, 1]


@pytest.mark.parametrize("count", [1, 4])
def test_the_helper_compiles(count):
    with compiling_for(90) as compiled:
        _inspect[1,](torch.zeros(4, dtype=torch.int32), torch.zeros(2, dtype=torch.int64), 1, count)
    assert "st.global" in compiled[0].asm["ptx"]
