"""How operators meet autograd."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


def is_recorded(*args: Any, **kwargs: Any) -> bool:
    """Whether autograd would record a call with these arguments."""
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args, **kwargs)


def call_without_backward(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """As on a card, the results need a gradient if an argument does, and pass none on."""
    with torch.no_grad():
        results = function(*args, **kwargs)
    tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]

    def attach(result: Tensor) -> Tensor:
        if not result.is_floating_point() or any(result is each for each in tensors):
            return result
        return _DeadEnd.apply(function.__name__, [result.detach()], *tensors)

    return pytree.tree_map_only(Tensor, attach, results)


class _DeadEnd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: str, result: list[Tensor], *_: Tensor) -> Tensor:
        ctx.operator = operator
        return result[0]  # a bare argument would come back as a view that cannot be written

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        message = f"{ctx.operator} has no backward pass, so no gradient flows through it."
        warnings.warn(message, stacklevel=1)
        return (None,) * len(ctx.needs_input_grad)
