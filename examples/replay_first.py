"""Replay first, update after: the order in which a serving engine drives a graph.

Each layer reads a cache that grows by one row a step. A graph binds shapes, so that read sits in
a task group, behind a gate. `replay()` returns at once and the graph runs up to the first gate.
The host then gives each layer its new length and opens its gate, and the same replay goes on.

    python examples/replay_first.py
"""

import torch

import torch_npu

LAYERS, CAPACITY, WIDTH = 4, 8, 64


def read(cache: torch.Tensor, length: int, out: torch.Tensor) -> torch.Tensor:
    return torch.sum(cache[:length], dim=0, out=out)


def main() -> None:
    npu = torch_npu.npu
    torch.manual_seed(0)
    weights = torch.randn(LAYERS, WIDTH, WIDTH, device="npu") / WIDTH**0.5
    caches = torch.randn(LAYERS, CAPACITY, WIDTH, device="npu")
    token = torch.zeros(WIDTH, device="npu")

    graph, groups = npu.NPUGraph(), []
    with npu.graph(graph):
        stream, hidden = npu.current_stream(), token
        for weight, cache in zip(weights, caches, strict=True):
            gate, context = npu.ExternalEvent(), torch.empty_like(hidden)
            gate.wait(stream)
            npu.graph_task_group_begin(stream)
            read(cache, CAPACITY, out=context)
            groups.append((gate, npu.graph_task_group_end(stream), cache, context))
            hidden = torch.tanh(weight @ (hidden + context))

    updates = npu.Stream()
    for length in range(1, CAPACITY + 1):
        token.normal_()
        graph.replay()
        with npu.stream(updates):
            for gate, handle, cache, context in groups:
                npu.graph_task_update_begin(updates, handle)
                read(cache, length, out=context)  # does not run: it replaces the captured call
                npu.graph_task_update_end(updates)
                gate.record(updates)  # every replay needs one record for each gate

        expected = token
        for weight, cache in zip(weights, caches, strict=True):
            expected = torch.tanh(weight @ (expected + cache[:length].sum(0)))
        torch.testing.assert_close(hidden, expected)
        print(f"length {length}: the replay equals eager")


if __name__ == "__main__":
    main()
