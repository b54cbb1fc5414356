"""Programs that are long or wide. They are planned and written, but not compiled."""

import torch
import torch.nn.functional as F

from anynpu.fusion.emitters.cuda.resident import source
from anynpu.fusion.emitters.cuda.resident.geometry import THREADS, Geometry
from anynpu.fusion.resident import stretches

from ..fused import capture, randn
from .common import planned


def layouts_of(function):
    x, w = randn(2, 16, dtype=torch.float16), randn(16, 16, dtype=torch.float16)
    graph, _results = capture(lambda: function(F.linear(x, w), w))
    layouts = [Geometry(node, 132, 227 * 1024) for node in planned(graph, 132)]
    assert layouts and all(map(source.write, layouts))
    return layouts


def test_a_chain_of_norms_does_not_exhaust_the_stack():
    def chain(y, w):
        for _ in range(70):
            y = F.layer_norm(y, [16], w[0], w[1])
        return y

    layouts_of(chain)


def test_a_chain_of_transposes_takes_no_exponential_time():
    def chain(*_):
        y = torch.arange(210, device="npu") + start
        for rows in (6, 10, 14) * 14:
            y = y.view(rows, -1).T.contiguous()
        return y

    start = randn(210)
    layouts_of(chain)


def test_a_step_has_no_more_operands_than_a_phase_has_room_for():
    bounds = iter(randn(512, 16))

    def tree(depth):
        return torch.cat([tree(depth - 1) for _ in range(4)]) if depth else next(bounds)

    def forest(*_):
        return torch.cat([torch.cat([tree(3), tree(2)]) for _ in range(4)])

    assert layouts_of(forest)[0].words <= THREADS


def test_a_kernel_of_too_many_stages_is_split(monkeypatch):
    def chain(y, w):
        for step in range(12):
            y = F.linear(y, w) * step
        return y

    monkeypatch.setattr(stretches, "_MOST_STAGES", 8)
    first, second = layouts_of(chain)
    assert max(len(first.node.stages), len(second.node.stages)) <= 8
