"""The steps of `nn.SyncBatchNorm`, for which PyTorch has only CUDA kernels."""

import torch
from torch import Tensor

_library = torch.library.Library("aten", "IMPL")


def register() -> None:
    for kernel in (
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
    ):
        _library.impl(kernel.__name__, kernel, "PrivateUse1")


def batch_norm_stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(input), _other_axes(input), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = counts.to(means.dtype)
    total = counts.sum()
    mean = counts @ means / total
    squares = counts @ (invstds.pow(-2) - eps + (means - mean).square())
    for running, new in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.lerp_(new.to(running.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


def batch_norm_elemt(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    output = (input - _along(input, mean)).mul_(_along(input, scale))
    return (output if bias is None else output.add_(_along(input, bias))).to(input.dtype)


def batch_norm_backward_reduce(
    grad: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *_: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    axes = _other_axes(input)
    sum_dy = _widened(grad).sum(axes)
    sum_dy_xmu = (input - _along(input, mean)).mul_(grad).sum(axes)
    dtype = (mean if weight is None else weight).dtype
    return sum_dy, sum_dy_xmu, (sum_dy_xmu * invstd).to(dtype), sum_dy.to(dtype, copy=True)


def batch_norm_backward_elemt(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = invstd.square() * sum_dy_xmu / total
    scale = invstd if weight is None else invstd * weight
    explained = (input - _along(input, mean)).mul_(_along(input, slope))
    residual = (grad - _along(input, sum_dy / total)).sub_(explained)
    return residual.mul_(_along(input, scale)).to(input.dtype)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_axes(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _along(input: Tensor, per_channel: Tensor) -> Tensor:
    return per_channel.view(-1, *[1] * (input.dim() - 2))
