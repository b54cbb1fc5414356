"""RMS normalisation."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from anynpu.ops.checks import Checks
from anynpu.ops.gradients import is_recorded
from anynpu.ops.registry import forward_only_operator, fused_kernel, public_operator


@public_operator
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Returns `self * rstd * gamma`, and `rstd = (mean(self**2) + epsilon) ** -0.5`.

    The mean is over the last `gamma.dim()` axes. `rstd` is float32, and carries no gradient.
    """
    _check(Checks("npu_rms_norm"), "self", self, gamma)
    if is_recorded(self, gamma):
        return _RmsNorm.apply(self, gamma, epsilon)
    return rms_norm(self, gamma, 0.0, epsilon)


@forward_only_operator
def npu_gemma_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """`npu_rms_norm` with `1 + gamma`."""
    _check(Checks("npu_gemma_rms_norm"), "self", self, gamma)
    return rms_norm(self, gamma, 1.0, epsilon)


@forward_only_operator
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the two results of `npu_rms_norm` for `x1 + x2`, and then that sum."""
    check = Checks("npu_add_rms_norm")
    _check(check, "x1", x1, gamma, x2=x2)
    check.typed("x2", x2, x1.dtype)
    check.shaped("x2", x2, x1.shape)
    return add_rms_norm(x1, x2, gamma, epsilon)


def _check(check: Checks, name: str, x: Tensor, gamma: Tensor, **others: Tensor) -> None:
    tensors = {name: x, "gamma": gamma, **others}
    check.on_one_npu(**tensors)
    check.floats(**tensors)
    if not 0 < gamma.dim() <= x.dim() or gamma.shape != x.shape[-gamma.dim() :]:
        check.fail(
            f"gamma must have the shape of the last axes of {name}, {tuple(x.shape)}, but has "
            f"{tuple(gamma.shape)}"
        )


def empty_results(x: Tensor, gamma: Tensor, *_: float) -> tuple[Tensor, Tensor]:
    reduced = (*x.shape[: -gamma.dim()], *[1] * gamma.dim())
    return x.new_empty(x.shape), x.new_empty(reduced, dtype=torch.float32)


def _axes(gamma: Tensor) -> list[int]:
    return list(range(-gamma.dim(), 0))


def _normalized(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    wide = x.contiguous().float()
    rstd = (wide.square().mean(_axes(weight), keepdim=True) + epsilon).rsqrt()
    return (wide * rstd * weight).to(x.dtype), rstd


@fused_kernel(meta=empty_results, cuda="norm")
def rms_norm(x: Tensor, gamma: Tensor, shift: float, epsilon: float) -> tuple[Tensor, Tensor]:
    return _normalized(x, gamma.float() + shift if shift else gamma, epsilon)


@fused_kernel(
    meta=lambda x, _, gamma, __: (*empty_results(x, gamma), x.new_empty(x.shape)), cuda="norm"
)
def add_rms_norm(
    x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    total = (x + residual).contiguous()
    return *_normalized(total, gamma, epsilon), total


@fused_kernel(
    meta=lambda x, gamma, *_: (x.new_empty(x.shape), gamma.new_empty(gamma.shape)), cuda="norm"
)
def rms_norm_backward(
    x: Tensor, gamma: Tensor, rstd: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    normal, wide = x.contiguous() * rstd, grad.contiguous().float()
    weighted = wide * gamma
    along = (weighted * normal).mean(_axes(gamma), keepdim=True)
    grad_gamma = (wide * normal).sum_to_size(gamma.shape)
    return ((weighted - normal * along) * rstd).to(x.dtype), grad_gamma.to(gamma.dtype)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        y, rstd = rms_norm(x, gamma, 0.0, epsilon)
        ctx.save_for_backward(x, gamma, rstd)
        ctx.mark_non_differentiable(rstd)
        return y, rstd

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gamma, rstd = ctx.saved_tensors
        return *rms_norm_backward(x, gamma, rstd, grad), None
