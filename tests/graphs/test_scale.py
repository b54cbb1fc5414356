"""Many graphs, and many replays. `--long` makes 100,000 of the replays."""

import json
import os

import torch

from torch_npu import npu

GRAPHS = 2000
MEBIBYTE = 1 << 20


def thread_count():
    return len(os.listdir("/proc/self/task"))


def test_many_graphs_share_one_pool_and_need_no_thread_or_stream():
    x, results = torch.ones(MEBIBYTE // 4, device="npu"), torch.zeros(GRAPHS, device="npu")
    pool, updates, graphs = npu.graph_pool_handle(), npu.Stream(), []

    def add_graph(number):
        """Each has temporaries of its own size, largest first, as serving engines capture them."""
        graph, gate = npu.NPUGraph(), npu.ExternalEvent()
        with npu.graph(graph, pool):
            doubled = x[number:] * 2
            gate.wait()
            results[number].copy_((doubled - 1).sum())
        graphs.append((graph, gate))

    def replay_all():
        for graph, _ in graphs:
            graph.replay()
        threads = thread_count()  # while they are all waiting
        for _, gate in graphs:
            gate.record(updates)
        npu.synchronize()
        return threads

    add_graph(0)
    threads, reserved = replay_all(), npu.memory_reserved()
    streams = [npu.Stream().npu_stream for _ in range(32)]
    for number in range(1, GRAPHS):
        add_graph(number)
    assert replay_all() <= threads
    assert results.tolist() == [len(x) - number for number in range(GRAPHS)]
    assert npu.memory_reserved() <= reserved + 4 * MEBIBYTE
    # Streams are handed out in turn, so any that a graph took would have shifted this round.
    assert [npu.Stream().npu_stream for _ in range(32)] == streams


def test_memory_is_flat_over_replays_with_updates(run_python, request):
    replays = 100_000 if request.config.getoption("long") else 3000
    # In a process of its own, whose heap has no free space to hide a leak in.
    program = f"""
        import json, os, torch, torch_npu
        npu, weak = torch.npu, torch_npu._C._weak_ref_tensor
        graph, gate, updates = npu.NPUGraph(), npu.ExternalEvent(), npu.Stream()
        total, one = torch.zeros(256, device="npu"), torch.ones(256, device="npu")
        with npu.graph(graph):
            out = torch.rand_like(total)
            gate.wait()
            npu.graph_task_group_begin(npu.current_stream())
            torch.mul(one, 0, out=out)
            handle = npu.graph_task_group_end(npu.current_stream())
            total += out
        out = weak(out)

        def update(step):
            with npu.stream(updates):
                fresh = torch.ones(256, device="npu")
                npu.graph_task_update_begin(updates, handle)
                torch.mul(fresh, step % 4, out=out)
                npu.graph_task_update_end(updates)
                gate.record()

        def memory_after(replays):
            for step in range(replays):
                if step % 2:
                    update(step)
                graph.replay()
                if not step % 2:
                    update(step)
                if step % 100 == 99:
                    npu.synchronize()
            resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
            return [npu.memory_allocated(), npu.memory_reserved(), resident]

        print(json.dumps([memory_after(1000), memory_after({replays}), total[0].item()]))
    """
    (*before, resident_before), (*after, resident), total = json.loads(run_python(program).stdout)
    assert total == 1.5 * (1000 + replays)
    assert after == before
    assert resident - resident_before < 2 * MEBIBYTE
