"""Collectives on side streams, on held streams, in graphs and in compiled code."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from anynpu.native import core

from .ranks import assert_same, on_ranks


def held(stream):
    gate = core.Gate("the test's gate")
    gate.hold(stream)
    return gate


@pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])
@on_ranks
def test_a_collective_follows_its_stream_and_precedes_the_waiter(rank, size, async_op):
    producer, consumer = torch.npu.Stream(), torch.npu.Stream()
    matrix, tensor = torch.eye(512).npu(), torch.zeros(512, 512).npu()
    torch.npu.synchronize()
    with torch.npu.stream(producer):
        for _ in range(20):
            tensor.addmm_(matrix, matrix)
        work = dist.all_reduce(tensor, async_op=async_op)
    with torch.npu.stream(consumer):
        work.wait() if async_op else consumer.wait_stream(producer)
        assert_same(tensor, torch.eye(512) * 20 * size)


@pytest.mark.parametrize("finish", ["blocking", "wait", "future"])
@on_ranks
def test_a_collective_waits_behind_a_gate(rank, size, finish):
    tensor, side = torch.zeros(3).npu(), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    gate = held(side)
    with torch.npu.stream(side):
        work = dist.all_reduce(tensor.add_(1), async_op=finish != "blocking")
    if finish == "blocking":
        torch.npu.current_stream().wait_stream(side)
    else:
        assert not work.is_completed()
        work.wait() if finish == "wait" else work.get_future().wait()
    doubled = tensor * 2
    gate.open()
    assert_same(doubled, torch.full([3], 2.0 * size))


@on_ranks
def test_a_collective_does_not_overtake_one_that_is_queued(rank, size):
    first, second, side = torch.ones(3).npu(), torch.full([3], 10.0).npu(), torch.npu.Stream()
    torch.npu.synchronize()
    gate = held(side) if rank == 0 else None
    with torch.npu.stream(side):
        dist.all_reduce(first)
    dist.all_reduce(second)
    if gate:
        gate.open()
    torch.npu.synchronize()
    assert (first.tolist(), second.tolist()) == ([size] * 3, [10 * size] * 3)


@on_ranks
def test_a_graph_repeats_its_collectives(rank, size):
    x, graph = torch.zeros(4).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        total = x * (rank + 1)
        dist.all_reduce(total, async_op=True).wait()
        whole = x.new_empty(size, 4)
        dist.all_gather_into_tensor(whole, total + rank)
        result = functional.all_reduce(whole, "max", dist.group.WORLD) + 1
    for value in (1.0, 2.0, 5.0):
        x.fill_(value)
        graph.replay()
        expected = value * sum(range(size + 1)) + torch.arange(size) + 1
        assert_same(result, expected[:, None].expand(size, 4))


@pytest.mark.usefixtures("several")
@on_ranks
def test_a_graph_repeats_its_messages(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    x, graph = torch.zeros(4).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        got = torch.empty_like(x)
        ring = [dist.P2POp(dist.isend, x + rank, after), dist.P2POp(dist.irecv, got, before)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        result = got * 2
    for value in (1.0, 2.0):
        x.fill_(value)
        graph.replay()
        assert_same(result, torch.full([4], 2 * (value + before)))


@on_ranks
def test_compiled_code_waits_for_its_collectives(rank, size):
    def layer(x, weight):
        total = x @ weight
        dist.all_reduce(total)
        return functional.all_gather_tensor(total @ weight @ weight, 0, dist.group.WORLD) @ total

    x, weight = torch.randn(256, 256).npu() + rank, torch.randn(256, 256).npu() / 64
    compiled = torch.compile(layer, fullgraph=True)
    for _ in range(3):
        torch.testing.assert_close(compiled(x, weight), layer(x, weight))
    assert torch._C._distributed_c10d._get_work_registry_size() == 0


@on_ranks
def test_dynamo_does_not_compile_the_backend_after_a_graph_break(rank, size):
    def function(x):
        x = x + 1
        dist.all_reduce(x, async_op=True).wait()
        return x * 2

    compiled_frames = len(torch._dynamo.convert_frame.input_codes.seen)
    assert torch.compile(function, backend="eager")(torch.ones(1).npu()).item() == 4 * size
    seen = [code() for code in torch._dynamo.convert_frame.input_codes.seen[compiled_frames:]]
    assert seen and not [code for code in seen if code and "/anynpu/distrib" in code.co_filename]
