"""Declares operators on import, and gives them to PyTorch only when the device is activated.

Schemas come from type annotations. `torch.library.custom_op` would do the same, but it registers
at once and imports Dynamo on its first call.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from anynpu import engines
from anynpu.device.dynamo import never_compile

_P = ParamSpec("_P")
_R = TypeVar("_R")

_declarations: list[Callable[[], None]] = []
_host_operators: set[str] = set()


def register() -> None:
    for declaration in _declarations:
        declaration()


def public_operator(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Makes `function` an operator of `torch.ops.npu`. Autograd and tracing see the calls in it."""

    def declare() -> None:
        _define("npu", function).impl(function.__name__, function, "CompositeImplicitAutograd")

    _declarations.append(declare)
    return _caller("npu", function)


def engine_kernel(
    *,
    meta: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Makes a function of engine tensors an operator of `torch.ops.anynpu`.

    The core forwards npu tensors to it as it does to aten's kernels: it is one task on a stream,
    and one opaque call in compiled code. `meta` must give its results' shapes and strides.
    """

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        def declare() -> None:
            name = function.__name__
            library = _define("anynpu", function, tags)
            never_compile(function)
            library.impl(name, function, engines.current().name.upper())
            library.impl(name, meta, "Meta")
            if backward:
                torch.library.register_autograd(
                    f"anynpu::{name}", backward, setup_context=setup_context, lib=library
                )

        _declarations.append(declare)
        return _caller("anynpu", function)

    return decorate


def device_operator(
    schema: str, *, fake: Callable[..., Any]
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Makes a function of npu tensors the kernel of an operator of `torch.ops.npu`.

    Compilers and graph handlers see the operator whole. It has no backward pass. The kernel and
    `fake` get only the keywords that differ from the schema's defaults. One meta tensor among
    real ones is enough to send a call to `fake`, so that must check devices too.
    """

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        def declare() -> None:
            library, name = _library("npu"), schema.partition("(")[0]
            library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
            never_compile(function)
            library.impl(name, function, "CompositeExplicitAutograd")
            library.impl(name, fake, "Meta")

        _declarations.append(declare)
        return function

    return decorate


def on_registration(function: Callable[[], None]) -> None:
    """Runs `function` when the operators declared before it exist."""
    _declarations.append(function)


def packet(name: str) -> Callable[..., Any]:
    """`torch.ops.npu.<name>` with its overloads, or with no device, a function that says so."""
    if engines.is_selected():
        return getattr(torch.ops.npu, name)
    return lambda *_, **__: check_active(name)


def host_operator(name: str) -> Callable[[Callable[_P, None]], Callable[_P, None]]:
    """Makes a function that acts on the host the operator `name`, or `name.overload`, of `npu`.

    Compilers keep its calls, in order. A graph runs compiled code that calls it at each replay.
    """

    def decorate(function: Callable[_P, None]) -> Callable[_P, None]:
        def declare() -> None:
            library = _define("npu", function, name=name)
            library.impl(name, function, "CompositeExplicitAutograd")
            library.impl(name, lambda *_, **__: None, "Meta")
            library._register_effectful_op(f"npu::{name}", torch.library.EffectType.ORDERED)
            torch.fx.node.has_side_effect(getattr(torch.ops.npu, name.partition(".")[0]))

        _declarations.append(declare)
        _host_operators.add(f"npu::{name}")
        return function

    return decorate


def is_host_operator(op: torch._ops.OpOverload) -> bool:
    return op.name() in _host_operators


def check_active(name: str) -> None:
    if not engines.is_selected():
        raise RuntimeError(f"{name} needs the npu device, but ANYNPU_ENGINE=off.")


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    # A fragment leaves the namespace open to other packages' operators.
    return torch.library.Library(namespace, "FRAGMENT")


def _define(
    namespace: str, function: Callable[..., Any], tags: tuple[torch.Tag, ...] = (), name: str = ""
) -> torch.library.Library:
    schema = (name or function.__name__) + torch.library.infer_schema(function, mutates_args=())
    library = _library(namespace)
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    return library


def _caller(namespace: str, function: Callable[_P, _R]) -> Callable[_P, _R]:
    operators, name = getattr(torch.ops, namespace), function.__name__

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        check_active(name)
        return getattr(operators, name)(*args, **kwargs)

    return call
