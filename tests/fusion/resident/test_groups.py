"""A model of torch_npu's operators, whose task groups of paged attention join the kernel."""

import dataclasses
import inspect

import pytest

from anynpu.fusion import optimizer
from anynpu.fusion.resident import form
from benchmarks import unmodified
from benchmarks.ascend_llama import Decoder
from benchmarks.workloads.graphs import GatedGroup
from torch_npu import npu

from ..fused import capture, optimize, outline, super_kernels
from .common import SMALL, error

MODEL = dataclasses.replace(unmodified.LLAMA_1B, **SMALL)
BATCH, CONTEXT = 2, 256


def is_one_kernel(graph):
    return (
        len(super_kernels(graph)) == 1
        and outline(graph).endswith("]")
        and "attend" in outline(graph)
    )


def has_attention(node):
    return any(isinstance(each, form.Attention) for each in node.stages)


class ByHand:
    def __init__(self, decoder):
        self.groups, self.side = [], npu.Stream()
        decoder([1] * BATCH)
        issue = lambda call: self.groups.append(GatedGroup(call))  # noqa: E731
        self.graph, self.logits = capture(decoder, [1] * BATCH, issue)

    def step(self, lengths, replay_first=True):
        npu.synchronize()
        if replay_first:
            self.graph.replay()
        with npu.stream(self.side):
            for group in self.groups:
                group.update(self.side, lengths=lengths)
                group.gate.record()
        if not replay_first:
            self.graph.replay()
        return self.logits.clone()


@pytest.mark.parametrize("quantized", [False, True])
def test_automatic_updates_reach_the_kernel(quantized, built):
    decoder = Decoder(MODEL, BATCH, CONTEXT, quantized)
    decoder([1] * BATCH)
    graph, logits = capture(decoder, [1] * BATCH, auto_dispatch_capture=True)
    optimize(graph)
    for replay_first, lengths in enumerate([[256, 17], [3, 130]]):
        steps = [graph.replay, lambda: graph.update([{"actual_seq_lengths_kv": lengths}])]  # noqa: B023
        for each in steps if replay_first else steps[::-1]:
            each()
        assert error(logits.clone(), decoder(lengths)) < 0.02
    assert is_one_kernel(graph), outline(graph)
    assert len(built) == 1


def test_a_step_is_one_kernel_also_if_its_variables_outlive_the_capture():
    decoder, lengths, frames = Decoder(MODEL, BATCH, CONTEXT), [200, 17], []

    def issue(call):
        frames.append(inspect.currentframe().f_back)  # as a debugger or a sanitizer does
        call()

    expected = decoder(lengths)
    graph, logits = capture(decoder, lengths, issue)
    optimize(graph)
    graph.replay()
    assert is_one_kernel(graph), outline(graph)
    assert error(logits, expected) < 0.02


@pytest.mark.parametrize("replay_first", [False, True])
def test_updates_by_hand_join_once_the_lengths_are_on_the_device(replay_first, built):
    decoder = Decoder(MODEL, BATCH, CONTEXT)
    program = ByHand(decoder)
    optimize(program.graph)
    for lengths in ([200, 17], [201, 18], [5, 256], [129, 128]):
        decoder.table.copy_(decoder.table.flip(0))
        assert error(program.step(lengths, replay_first), decoder(lengths)) < 0.02
    assert is_one_kernel(program.graph)
    assert len(built) == 2
    assert not program.graph._fusion.is_outdated


def test_groups_stay_apart_if_updates_keep_replacing_their_tensors(built):
    decoder, lengths = Decoder(MODEL, BATCH, CONTEXT), [200, 17]
    program = ByHand(decoder)
    optimize(program.graph)
    tables = []
    for _ in range(5):
        tables.append(decoder.table)
        decoder.table = decoder.table.roll(1, 1)
        assert error(program.step(lengths), decoder(lengths)) < 0.02
    assert len(super_kernels(program.graph)) == MODEL.layers + 1
    assert not has_attention(built[-1])


def test_replays_go_on_if_the_graph_cannot_be_optimised_again(monkeypatch):
    def refuse(*_):
        raise MemoryError("no room")

    decoder, lengths = Decoder(MODEL, BATCH, CONTEXT), [200, 17]
    program = ByHand(decoder)
    optimize(program.graph)
    monkeypatch.setattr(optimizer, "rewrite", refuse)
    program.step(lengths)
    with pytest.warns(UserWarning, match="optimised again.*no room") as caught:
        for _ in range(2):
            assert error(program.step(lengths), decoder(lengths)) < 0.02
    assert len(caught) == 1
