"""In-place rotations, whose last copy is put off."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from benchmarks import unmodified
from benchmarks.ascend_llama import Decoder

from ..fused import capture, optimize, outline, randn, tasks
from .common import SMALL, error, planned


def test_a_layer_that_rotates_in_place_has_six_barriers():
    phases = []
    for layers in (2, 4):
        decoder = Decoder(dataclasses.replace(unmodified.LLAMA_1B, **SMALL | {"layers": layers}), 1)
        kept = []  # the queries, so that they must be written
        graph, _logits = capture(decoder, [9], lambda call: kept.append(call) or call())  # noqa: B023
        (node,) = planned(graph, 132)
        phases.append(len(node.phases))
    assert phases[1] - phases[0] == 2 * 6


FOLLOWERS = {
    "reads a part": lambda x, part, turned, w: part[:, 8:] * 2,
    "reads more": lambda x, part, turned, w: x * 2,
    "reads bits": lambda x, part, turned, w: part.view(torch.int16) < 0,
    "multiplies": lambda x, part, turned, w: F.linear(part, w),
    "writes it": lambda x, part, turned, w: x[:, 16:24].zero_().sum() + part,
    "changes it": lambda x, part, turned, w: part.mul_(3) + 1,
    "changes the source": lambda x, part, turned, w: turned.neg_() - part,
}


@pytest.mark.parametrize("rotations", [1, 6])
@pytest.mark.parametrize("follower", FOLLOWERS)
def test_what_follows_sees_the_result(follower, rotations, built):
    x, w, tables = (randn(*each, dtype=torch.float16) for each in ((1, 224), (32, 32), (2, 32)))

    def step(x):
        parts = x[:, 16:208].split(32, 1)[:rotations]
        sources = []
        for part in parts:
            turned = torch_npu.npu_rotary_mul(part[None, None], *tables[:, None, None, None])[0, 0]
            part.copy_(turned)
            sources.append(turned)
        return FOLLOWERS[follower](x, parts[0], sources[0], w), F.linear(w[:2], w)

    twin = x.clone()
    expected, _ = step(twin)
    graph, (result, _) = capture(step, x)
    optimize(graph)
    graph.replay()
    assert len(built) == len(tasks(graph)) == 1, outline(graph)
    assert error(result, expected) < 2e-3 and error(x, twin) < 2e-3
