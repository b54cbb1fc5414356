"""Rotary position embeddings.

A head's elements form pairs (a, b), which lie in its two halves or side by side. A pair becomes
(a * cos - b * sin, b * cos + a * sin), where each element has its own entry in both tables.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from anynpu.ops.checks import Checks
from anynpu.ops.gradients import is_recorded
from anynpu.ops.registry import forward_only_operator, fused_kernel, public_operator


@public_operator
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """`self * r1 + turned * r2`, where the cosines r1 and the sines r2 broadcast to `self`.

    With "half", `turned` is `cat(-second half, first half)` of each head. With "interleave", each
    pair of neighbours (a, b) becomes (-b, a). Given a matrix, it is `self @ rotate`.
    """
    check = Checks("npu_rotary_mul")
    check.on_one_npu(self=self, r1=r1, r2=r2, rotate=rotate)
    check.floats(self=self, r1=r1, r2=r2, rotate=rotate)
    check.one_of("rotary_mode", rotary_mode, "half", "interleave")
    check.ranked("self", self, 3, 4)
    check_tables(check, self.shape, is_paired=rotate is None, r1=r1, r2=r2)
    if rotate is not None:
        check.shaped("rotate", rotate, (self.size(-1),) * 2)
        wide = self.float()
        return (wide * r1).addcmul(wide @ rotate.float(), r2).to(self.dtype).contiguous()
    adjacent = rotary_mode == "interleave"
    if is_recorded(self, r1, r2):
        return _Rotation.apply(self, r1, r2, adjacent)
    return rotate_pairs(self, r1, r2, adjacent, adjacent, False)


@forward_only_operator
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Moves each head's even elements before its odd ones, and rotates that in halves."""
    check = Checks("npu_interleave_rope")
    check.on_one_npu(x=x, cos=cos, sin=sin)
    check.floats(x=x, cos=cos, sin=sin)
    check.ranked("x", x, 4)
    check_tables(check, x.shape, is_paired=True, cos=cos, sin=sin)
    return rotate_pairs(x, cos, sin, True, False, False)


def check_tables(check: Checks, shape: Sequence[int], is_paired: bool, **tables: Tensor) -> None:
    if is_paired and shape[-1] % 2:
        check.fail(f"a head must have an even size, but the input has shape {tuple(shape)}")
    for name, table in tables.items():
        own = table.shape
        pairs = zip(reversed(own), reversed(shape), strict=False)
        fits = 0 < len(own) <= len(shape) and own[-1] == shape[-1]
        if not fits or not all(size == 1 or size == full for size, full in pairs):
            check.fail(
                f"{name} must broadcast to {tuple(shape)} and have all of its last axis, but has "
                f"shape {tuple(own)}"
            )


def _split(x: Tensor, adjacent: bool) -> tuple[Tensor, ...]:
    half = x.size(-1) // 2
    return (
        x.unflatten(-1, (half, 2)).unbind(-1) if adjacent else x.split_with_sizes((half, half), -1)
    )


def _join(a: Tensor, b: Tensor, adjacent: bool) -> Tensor:
    return torch.stack([a, b], -1).flatten(-2) if adjacent else torch.cat([a, b], -1)


@fused_kernel(meta=lambda x, *_: x.new_empty(x.shape), cuda="rotary")
def rotate_pairs(
    x: Tensor, cos: Tensor, sin: Tensor, adjacent_in: bool, adjacent_out: bool, transposed: bool
) -> Tensor:
    """The tables are laid out like the result. The transposed map is the backward pass."""
    a, b = _split(x.float(), adjacent_in)
    (cos_a, cos_b), (sin_a, sin_b) = _split(cos, adjacent_out), _split(sin, adjacent_out)
    if transposed:
        sin_a, sin_b = -sin_b, -sin_a
    parts = (a * cos_a - b * sin_a).to(x.dtype), (b * cos_b + a * sin_b).to(x.dtype)
    return _join(*parts, adjacent_out).contiguous()


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, adjacent: bool) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, cos, sin)
        ctx.adjacent = adjacent
        return rotate_pairs(x, cos, sin, adjacent, adjacent, False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, cos, sin), adjacent = ctx.saved_tensors, ctx.adjacent
        grad_x = grad_cos = grad_sin = None
        if ctx.needs_input_grad[0]:
            grad_x = rotate_pairs(grad, cos, sin, adjacent, adjacent, True)
        if x is not None:
            wide, (a, b) = grad.float(), _split(x, adjacent)
            grad_cos = (wide * x).sum_to_size(cos.shape).to(cos.dtype)
            grad_sin = (wide * _join(-b, a, adjacent)).sum_to_size(sin.shape).to(sin.dtype)
        return grad_x, grad_cos, grad_sin, None
