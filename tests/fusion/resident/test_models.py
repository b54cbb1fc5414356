"""Whole decode steps of transformers' models, each as one kernel."""

import dataclasses

import pytest
import torch

from anynpu.fusion.resident import form
from benchmarks import unmodified

from ..fused import capture, optimize, tasks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SMALL = {"layers": 2, "width": 128, "heads": 4, "kv_heads": 2, "mlp_width": 200, "vocabulary": 150}


def step_of(model, batch, context=40, **sizes):
    model = dataclasses.replace(model, **SMALL | sizes).build(torch.device("npu"))
    return unmodified.decode_step(model, batch, context)


def error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


@pytest.mark.parametrize(
    ("model", "batch"),
    [(unmodified.LLAMA_1B, 1), (unmodified.QWEN3_1_7B, 3), (unmodified.QWEN2_7B, 18)],
    ids=lambda each: getattr(each, "kind", each),
)
def test_a_step_is_one_kernel_and_always_gives_the_same(model, batch, built):
    step = step_of(model, batch)
    expected = step()
    graph, logits = capture(step)
    optimize(graph)
    graph.replay()
    first = logits.clone()
    logits.zero_()
    graph.replay()

    assert len(tasks(graph)) == len(built) == 1, tasks(graph)
    assert error(first, expected) < 0.01
    assert torch.equal(logits, first)
