"""Compiles kernels for a GPU in the dialect, apart from their plain selves, and launches them."""

import collections
import copy
import dataclasses
import functools
import inspect
import math
import re
from contextvars import ContextVar
from typing import Any

from triton import JITFunction
from triton.compiler import ASTSource

from anynpu.compiler.user_kernels import dialect
from anynpu.compiler.user_kernels.cann import options
from anynpu.compiler.user_kernels.dialect.generator import translating
from anynpu.compiler.user_kernels.dialect.padding import Padded
from anynpu.upstream import Original, patch, require

_run = inspect.unwrap(JITFunction.run)
_SHAPE = re.compile(r"tensor<(\d+(?:x\d+)*)x")
# Set while a compilation can start again with more.
_warps_asked: ContextVar[int | None] = ContextVar("warps_asked", default=None)


class _TooFewWarps(Exception):
    """Its argument is how many are needed."""


def mark(kernel: JITFunction) -> JITFunction:
    """From now on Triton compiles it in the dialect, and keeps that under other keys."""
    require("dialect")
    kernel.is_in_dialect = not kernel.is_gluon()
    return kernel


@patch("dialect", "ASTSource.hash")
def _hash_dialect(original: Original, source: ASTSource) -> str:
    return original(source) + (dialect.digest() if _is_marked(source) else "")


@patch("dialect", "ASTSource.make_ir")
def _translate(original: Original, source: ASTSource, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_marked(source):
        return original(source, *args, **kwargs)
    with translating(Padded):
        module = original(source, *args, **kwargs)
    if (asked := _warps_asked.get()) and (needed := enough_warps(str(module), asked)) > asked:
        raise _TooFewWarps(needed)
    return module


def enough_warps(ttir: str, asked: int) -> int:
    """A card ignores `num_warps`, so its blocks may be far more than a thread's registers hold.

    Such a kernel would take minutes to compile, and spill.
    """
    sizes = (math.prod(map(int, shape.split("x"))) for shape in set(_SHAPE.findall(ttir)))
    per_lane = max(sizes, default=1) // 32
    return asked if per_lane <= 128 * asked else max(asked, min(per_lane // 32, 16))


def _compile_with_enough_warps(kernel: JITFunction, *given: Any) -> Any:
    *first, asked, attributes, warmup = given
    token = _warps_asked.set(asked.num_warps)
    try:
        return JITFunction._do_compile(kernel, *given)
    except _TooFewWarps as error:
        enough = dataclasses.replace(asked, num_warps=error.args[0])
    finally:
        _warps_asked.reset(token)
    return JITFunction._do_compile(kernel, *first, enough, attributes, warmup)


def _is_marked(source: ASTSource) -> bool:
    return getattr(source.fn, "is_in_dialect", False)


def launch(kernel: JITFunction, grid: Any, arguments: dict[str, Any], warmup: bool = False) -> Any:
    """The arguments are by name, and include options such as `num_warps`."""
    settings = options.without_hints(kernel, arguments)
    # By position, since a parameter may well be called `grid`.
    own = [settings.pop(parameter.name, parameter.default) for parameter in kernel.params]
    return _run(twin_of(kernel), *own, grid=grid, warmup=warmup, **settings)


def twin_of(kernel: JITFunction) -> JITFunction:
    """The kernel in the dialect, with a cache of its own."""
    try:
        return kernel.npu_twin
    except AttributeError:
        twin = mark(copy.copy(kernel))
        twin.device_caches = collections.defaultdict(twin.create_binder)
        twin._do_compile = functools.partial(_compile_with_enough_warps, twin)
        # Threads that launch at once must all get one twin, and a finished one.
        return vars(kernel).setdefault("npu_twin", twin)
