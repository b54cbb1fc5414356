"""Random programs around products, against eager code."""

import random

import torch
import torch.nn.functional as F

import torch_npu

from ..fused import capture, optimize
from .common import error


class Program:
    """Each step makes a matrix from earlier ones, or changes one in place."""

    def __init__(self, seed):
        self.seed, choose = seed, random.Random(seed).choice
        self.dtype = choose([torch.bfloat16, torch.float16, torch.float16])
        self.rows, self.width = choose([1, 2, 3, 8, 9, 17, 32]), choose([16, 48, 80, 272])
        self._constants = {}

    def inputs(self):
        x, state = torch.randn(2, self.rows, self.width, dtype=self.dtype).npu().unbind()
        return x, state, torch.randperm(self.rows).npu()

    def constant(self, *sizes):
        key = self._position, sizes
        if key not in self._constants:
            self._constants[key] = (torch.randn(sizes) / sizes[-1] ** 0.5).to("npu", self.dtype)
        return self._constants[key]

    def __call__(self, x, state, order):
        draw, made, self.order = random.Random(self.seed), [x, state], order
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for self._position in range(14):
            step = self.step_linear if self._position % 4 == 1 else draw.choice(steps)
            a, b = draw.choice(made[-2:]), draw.choice(made)
            made.append(step(a, b))
        return made[-1], *draw.sample(made, 2)

    def step_linear(self, a, b):
        return F.linear(a.contiguous(), self.constant(self.width, self.width))

    def step_biased(self, a, b):
        weights = self.constant(self.width + 3, self.width)
        return F.linear(a.contiguous(), weights, self.constant(self.width + 3))[:, 3:] + b

    def step_gated(self, a, b):
        gate, up = F.linear(a.contiguous(), self.constant(2 * self.width, self.width)).chunk(2, 1)
        return F.gelu(gate) * up.tanh()

    def step_two_products(self, a, b):
        weights = self.constant(2, self.width, self.width)
        return F.linear(a.contiguous(), weights[0]) - F.linear(b.contiguous(), weights[1]).abs()

    def step_sum(self, a, b):
        return torch.add(a, b, alpha=0.5)

    def step_in_place(self, a, b):
        return a.mul_(0.5).add_(b.sigmoid())

    def step_into_a_half(self, a, b):
        half = self.width // 2
        a[:, half:] = b[:, :half].cos()
        return a

    def step_rms_norm(self, a, b):
        wide = a.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt()).to(a.dtype)

    def step_add_rms_norm(self, a, b):
        return torch_npu.npu_add_rms_norm(a, b, 1 + self.constant(self.width), 0.1)[0]

    def step_statistic_of_a_norm(self, a, b):
        normal, inverse = torch_npu.npu_rms_norm(a, 1 + self.constant(self.width), 0.1)
        return (self.step_linear(normal, b) * inverse).to(a.dtype)

    def step_statistic_of_other_rows(self, a, b):
        inverse = torch_npu.npu_rms_norm(b, self.constant(self.width), 0.5)[1]
        return (self.step_linear(a, b) * inverse).to(a.dtype)

    def step_norm_of_heads(self, a, b):
        return F.layer_norm(a.unflatten(1, (2, -1)), [self.width // 2], eps=0.1).flatten(1)

    def step_row_statistic(self, a, b):
        return b - a.float().mean(1, keepdim=True).to(b.dtype)

    def step_rotate(self, a, b):
        return torch.cat([-a[:, 5:], b[:, :5]], 1)

    def step_rotate_pairs(self, a, b):
        cos, sin = self.constant(2, 1, 1, 1, self.width) + 0.5
        return torch_npu.npu_rotary_mul(a[None, :, None], cos, sin, "interleave")[0, :, 0]

    def step_rotate_in_place(self, a, b):
        return a.copy_(self.step_rotate_pairs(a, b))

    def step_transpose(self, a, b):
        return a.T.contiguous().view(a.shape) + b[:1]

    def step_mask(self, a, b):
        columns = torch.arange(self.width, device="npu")
        is_kept = (columns * 2 >= self.order[:, None] + 3) & (columns != 9)
        return torch.where(is_kept, a, b.clamp(-0.5, 1)).masked_fill(columns < 1, 0.25)

    def step_select(self, a, b):
        return a[self.order - self.rows] + b.index_select(0, self.order)

    def step_gather(self, a, b):
        return a.gather(0, self.order[:, None].expand(a.shape))

    def step_scatter(self, a, b):
        return a.index_copy_(0, self.order[:1], b[-1:] * 2)

    def step_with_no_code(self, a, b):
        return a.flip(0)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(600 if metafunc.config.getoption("long") else 8))


def test_it_agrees_with_eager_code(seed, built):
    program = Program(seed)
    inputs = program.inputs()
    program(*program.inputs())
    graph, results = capture(program, *inputs)
    optimize(graph)
    for _ in range(2):
        fresh = program.inputs()
        for each, values in zip(inputs, fresh, strict=True):
            each.copy_(values)
        expected = program(*fresh)
        graph.replay()
        for actual, wanted in zip((*results, *inputs[:2]), (*expected, *fresh[:2]), strict=True):
            assert error(actual, wanted) < 4 * torch.finfo(program.dtype).eps
    assert built
