"""When `torch_npu.<name>` may call its operator's function without PyTorch's dispatcher.

Going through it converts every argument to C++ and back, which takes as long as a small kernel.
That can be left out if it would change no argument, and nothing is watching for the operator.
"""

import enum
import functools
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

# An argument's type, or for a list, the types of its elements.
_Kind = type | frozenset[type]


def is_watched() -> bool:
    """By a mode, a transform of `torch.func`, TorchScript's tracer or the profiler."""
    return bool(
        torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def exactness_test(function: Callable[..., Any]) -> Callable[[tuple, dict[str, Any]], bool]:
    """Gives a test of whether arguments have the very types that `function` declares."""

    @functools.lru_cache(256)
    def are_declared(names: tuple[str, ...], *kinds: _Kind) -> bool:
        signature, first_named = inspect.signature(function), len(kinds) - len(names)
        named = dict(zip(names, kinds[first_named:], strict=True))
        try:
            bound = signature.bind(*kinds[:first_named], **named).arguments
        except TypeError:
            return False
        return all(_is(kind, signature.parameters[k].annotation) for k, kind in bound.items())

    def are_exact(args: tuple, kwargs: dict[str, Any]) -> bool:
        values = (*args, *kwargs.values()) if kwargs else args
        kinds: Sequence[_Kind] = tuple(map(type, values))
        if list in kinds:
            kinds = [frozenset(map(type, v)) if type(v) is list else type(v) for v in values]
        return are_declared(tuple(kwargs), *kinds)

    return are_exact


def _is(kind: _Kind, annotation: Any) -> bool:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _is(kind, members[0])
    if origin in (types.UnionType, typing.Union):
        return any(_is(kind, member) for member in members)
    if isinstance(kind, frozenset):
        return origin is Sequence and all(_is(each, members[0]) for each in kind)
    if issubclass(kind, enum.IntEnum):
        return annotation is int
    return annotation is (Tensor if kind is torch.nn.Parameter else kind)
