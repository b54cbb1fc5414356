"""Lets a call of an operator go straight to its definition, without PyTorch's dispatcher.

Going through it converts every argument to C++ and back, which takes as long as a small kernel.
That can be left out if it would change no argument, and nothing is watching for the operator.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from anynpu.device.dynamo import never_compile

Run = Callable[[tuple, dict[str, Any], Iterable[Any]], Any]
# An argument's type, or for a list, the types of its elements.
_Kind = type | frozenset[type]

_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "TensorType": (Tensor, torch.nn.Parameter),
    "SymIntType": (int,),
    "IntType": (int, torch.dtype),  # see `schemas.DType`
    "ScalarTypeType": (torch.dtype,),
    "FloatType": (float,),
    "NumberType": (int, float),
    "BoolType": (bool,),
    "StringType": (str,),
}


def offer(op: OpOverload, run: Run) -> None:
    """Has `op`, and the packet of which it is an overload, call `run` if they may.

    It gets `args`, `kwargs`, and those of their values that are tensors or lists of them.
    """
    for each, kind in ((op, _Overload), (op.overloadpacket, _Packet)):
        runs = vars(each).setdefault("_runs", {})
        runs[op] = run
        vars(each)["_match"] = functools.lru_cache(256)(functools.partial(_match, runs))
        each.__class__ = kind


class _Match(NamedTuple):
    run: Run
    holds_tensors: list[bool]  # for each value


def _call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_watched():
        values = (*args, *kwargs.values()) if kwargs else args
        kinds = [frozenset(map(type, v)) if type(v) is list else type(v) for v in values]
        if match := self._match(tuple(kwargs), *kinds):
            return match.run(args, kwargs, itertools.compress(values, match.holds_tensors))
    return self._op(*args, **kwargs)


never_compile(_call)


class _Overload(OpOverload):
    __call__ = _call


class _Packet(OpOverloadPacket):
    __call__ = _call


def _is_watched() -> bool:
    """By a mode, a transform of `torch.func`, TorchScript's tracer or the profiler."""
    return bool(
        torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def _match(runs: dict[OpOverload, Run], keywords: tuple[str, ...], *kinds: _Kind) -> _Match | None:
    """The overload that declares the very types given."""
    count = len(kinds) - len(keywords)
    for op, run in runs.items():
        arguments = op._schema.arguments
        names = [each.name for each in arguments if not each.kwarg_only][:count] + list(keywords)
        given = dict(zip(names, kinds, strict=False))
        fits = all(
            _is(given.pop(each.name), each.real_type)
            if each.name in given
            else each.has_default_value()
            for each in arguments
        )
        if fits and not given and len(set(names)) == len(kinds):
            return _Match(run, list(map(_holds_tensors, kinds)))
    return None


def _holds_tensors(kind: _Kind) -> bool:
    return (
        any(map(_holds_tensors, kind)) if isinstance(kind, frozenset) else issubclass(kind, Tensor)
    )


def _is(kind: _Kind, declared: Any) -> bool:
    if isinstance(declared, torch.OptionalType):
        return kind is type(None) or _is(kind, declared.getElementType())
    if isinstance(kind, frozenset):
        is_list = isinstance(declared, torch.ListType)
        return is_list and all(_is(each, declared.getElementType()) for each in kind)
    exact = _PYTHON_TYPES.get(declared.kind(), ())
    return (int if issubclass(kind, enum.IntEnum) else kind) in exact
