"""Lets a call of an operator go straight to its definition, without PyTorch's dispatcher.

Going through it converts every argument to C++ and back, which takes as long as a small kernel.
That can be left out if it would change no argument, and nothing is watching for the operator.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from anynpu.device.dynamo import never_compile
from anynpu.native import core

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


class Target(Protocol):
    """What stands behind an operator. `core.kinds_of` says which calls are plain."""

    @property
    def definition(self) -> Callable[..., Any]:
        """Takes those. It is read at each call, since strict mode replaces it."""

    def run_with_care(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the others."""


def offer(op: OpOverload, target: Target) -> None:
    """Has `op`, and the packet of which it is an overload, call `target` if they may."""
    for each, kind in ((op, _Overload), (op.overloadpacket, _Packet)):
        targets = vars(each).setdefault("_targets", {})
        targets[op] = target
        vars(each)["_match"] = functools.lru_cache(256)(functools.partial(_match, targets))
        each.__class__ = kind


def _call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not core.is_watched():
        is_plain, kinds = core.kinds_of(args, kwargs)
        if target := self._match(*kinds):
            return (target.definition if is_plain else target.run_with_care)(*args, **kwargs)
    return self._op(*args, **kwargs)


never_compile(_call)


class _Overload(OpOverload):
    __call__ = _call


class _Packet(OpOverloadPacket):
    __call__ = _call


def _match(
    targets: dict[OpOverload, Target], keywords: tuple[str, ...], *kinds: _Kind
) -> Target | None:
    """The overload that declares the very types given."""
    count = len(kinds) - len(keywords)
    for op, target in targets.items():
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
            return target
    return None


def _is(kind: _Kind, declared: Any) -> bool:
    if isinstance(declared, torch.OptionalType):
        return kind is type(None) or _is(kind, declared.getElementType())
    if isinstance(kind, frozenset):
        is_list = isinstance(declared, torch.ListType)
        return is_list and all(_is(each, declared.getElementType()) for each in kind)
    exact = _PYTHON_TYPES.get(declared.kind(), ())
    return (int if issubclass(kind, enum.IntEnum) else kind) in exact
