"""Activations, most of which gate one half of a tensor with the other."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from anynpu.ops.checks import INDICES, Checks
from anynpu.ops.gradients import is_recorded
from anynpu.ops.registry import forward_only_operator, fused_kernel, public_operator

FAST_GELU_SLOPE = 1.702


@public_operator
def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    """`silu(a) * b`, for the halves a and b along `dim`."""
    axis = _halved_axis(Checks("npu_swiglu"), "self", self, dim)
    return _SwiGlu.apply(self, axis) if is_recorded(self) else swiglu(self, axis)


@public_operator
def npu_geglu(
    self: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns `a * gelu(b)` and `gelu(b)`, where b is the second half unless `activate_left`.

    `approximate` is 1 for GELU's tanh form, and 0 for the exact one.
    """
    check = Checks("npu_geglu")
    axis = _halved_axis(check, "self", self, dim)
    check.one_of("approximate", approximate, 0, 1)
    left, right = _halves(self, axis)
    plain, activated = (right, left) if activate_left else (left, right)
    gate = F.gelu(activated, approximate="tanh" if approximate else "none")
    return (plain * gate).contiguous(), gate.contiguous()


@forward_only_operator
def npu_clipped_swiglu(
    x: Tensor,
    *,
    group_index: Tensor | None = None,
    dim: int = -1,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool = True,
) -> Tensor:
    """`a * sigmoid(alpha * a) * (clamp(b, -limit, limit) + bias)`, with a capped at `limit`.

    a and b are the even and odd elements along `dim`, or its halves if not `interleaved`. A card
    defines only the first `sum(group_index)` rows. Here all are computed.
    """
    check = Checks("npu_clipped_swiglu")
    axis = _halved_axis(check, "x", x, dim, group_index=group_index)
    check.typed("group_index", group_index, *INDICES)
    check.ranked("group_index", group_index, 1)
    if not limit >= 0:
        check.fail(f"limit must not be negative, but is {limit}")
    return clipped_swiglu(x, axis, alpha, limit, bias, interleaved)


@public_operator
def npu_fast_gelu(self: Tensor) -> Tensor:
    """`self * sigmoid(1.702 * self)`."""
    check = Checks("npu_fast_gelu")
    check.on_one_npu(self=self)
    check.floats(self=self)
    return _FastGelu.apply(self) if is_recorded(self) else fast_gelu(self)


def _halved_axis(check: Checks, name: str, x: Tensor, dim: int, **others: Tensor | None) -> int:
    check.on_one_npu(**{name: x}, **others)
    check.floats(**{name: x})
    axis = check.axis("dim", dim, x)
    if x.size(axis) % 2:
        check.fail(f"{name} must have an even size along dim {dim}, but has {tuple(x.shape)}")
    return axis


def _halves(x: Tensor, axis: int, interleaved: bool = False) -> tuple[Tensor, ...]:
    half = x.size(axis) // 2
    if interleaved:
        return x.unflatten(axis, (half, 2)).unbind(axis + 1)
    return x.split_with_sizes((half, half), axis)


def _slope(x: Tensor) -> Tensor:
    """The derivative of `silu`."""
    gate = x.sigmoid()
    return gate * (1 + x * (1 - gate))


def empty_half(x: Tensor, axis: int, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:axis], x.size(axis) // 2, *x.shape[axis + 1 :]))


def _empty_whole(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@fused_kernel(meta=empty_half, cuda="activation")
def swiglu(x: Tensor, axis: int) -> Tensor:
    a, b = _halves(x.float(), axis)
    return (F.silu(a) * b).to(x.dtype).contiguous()


@fused_kernel(meta=_empty_whole, cuda="activation")
def swiglu_backward(x: Tensor, axis: int, grad: Tensor) -> Tensor:
    a, b = _halves(x.float(), axis)
    return torch.cat([grad * b * _slope(a), grad * F.silu(a)], axis).to(x.dtype).contiguous()


@fused_kernel(meta=empty_half, cuda="activation")
def clipped_swiglu(
    x: Tensor, axis: int, alpha: float, limit: float, bias: float, interleaved: bool
) -> Tensor:
    a, b = _halves(x.float(), axis, interleaved)
    a = a.clamp(max=limit)
    return (a * (alpha * a).sigmoid() * (b.clamp(-limit, limit) + bias)).to(x.dtype).contiguous()


@fused_kernel(meta=_empty_whole, cuda="activation")
def fast_gelu(x: Tensor) -> Tensor:
    return (x * (FAST_GELU_SLOPE * x.float()).sigmoid()).to(x.dtype).contiguous()


@fused_kernel(meta=_empty_whole, cuda="activation")
def fast_gelu_backward(x: Tensor, grad: Tensor) -> Tensor:
    return (grad * _slope(FAST_GELU_SLOPE * x.float())).to(x.dtype).contiguous()


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.axis = axis
        return swiglu(x, axis)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return swiglu_backward(ctx.saved_tensors[0], ctx.axis, grad), None


class _FastGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return fast_gelu(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return fast_gelu_backward(ctx.saved_tensors[0], grad)
