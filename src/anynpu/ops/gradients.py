"""How operators meet autograd."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree


def is_recorded(*args: Any, **kwargs: Any) -> bool:
    """Whether autograd would record a call with these arguments."""
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args, **kwargs)


def refuse_tangents(kernel: str, args: Any) -> None:
    """Forward-mode autograd would take the tangent of a kernel's result to be 0."""
    for each in pytree.tree_leaves(args):
        if isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None:
            raise NotImplementedError(f"anynpu's kernel {kernel} has no forward-mode derivative.")


def call_without_backward(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """As on a card, the results need a gradient if an argument does, and pass none on."""
    with torch.no_grad():
        results = function(*args, **kwargs)
    tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]

    def attach(result: Tensor) -> Tensor:
        if any(result is each for each in tensors):
            # It was written, so its history is no longer true. A cache with none gains none.
            has_history = (result if result._base is None else result._base).grad_fn is not None
            return _DeadEnd.apply(result, function.__name__, None) if has_history else result
        if not result.is_floating_point():
            return result
        return _DeadEnd.apply(None, function.__name__, [result.detach()], *tensors)

    return pytree.tree_map_only(Tensor, attach, results)


class _DeadEnd(torch.autograd.Function):
    """Returns the tensor that was written, or else the one in `new`."""

    @staticmethod
    def forward(ctx: Any, written: Tensor | None, operator: str, new: Any, *_: Tensor) -> Tensor:
        ctx.operator = operator
        if written is None:
            return new[0]  # a bare argument would come back as a view that cannot be written
        ctx.mark_dirty(written)
        return written

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        message = f"{ctx.operator} has no backward pass, so no gradient flows through it."
        warnings.warn(message, stacklevel=1)
        # None for a view that was written would take the gradient from the rest of its base too.
        of_written, *others = ctx.needs_input_grad
        return torch.zeros_like(grad) if of_written else None, *[None] * len(others)
