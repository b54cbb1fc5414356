"""`mstx`: marks and ranges in a profile."""

import functools
import itertools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.autograd.profiler import record_function

_P = ParamSpec("_P")
_R = TypeVar("_R")
_ids = itertools.count(1)
_open: dict[int, record_function | None] = {}  # None once its profile has ended
_IN_COMPILED_CODE = 0  # the id of a range that is not recorded


class mstx:
    """They are on the host's timeline, whatever `stream` is. A `domain` prefixes the message."""

    @staticmethod
    def mark(message: str, stream: torch.Stream | None = None, domain: str = "default") -> None:
        with _range(message, domain):
            pass

    @staticmethod
    def range_start(
        message: str, stream: torch.Stream | None = None, domain: str = "default"
    ) -> int:
        """Returns the id that ends the range. Ranges need not nest."""
        if torch.compiler.is_compiling():
            return _IN_COMPILED_CODE
        range_id = next(_ids)
        _open[range_id] = _range(message, domain).__enter__()
        return range_id

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if range_id == _IN_COMPILED_CODE:
            return
        if range_id not in _open:
            raise ValueError(f"mstx.range_end: {range_id!r} is not the id of an open range")
        if recorded := _open.pop(range_id):
            recorded.__exit__(None, None, None)

    @staticmethod
    def mstx_range(
        msg: str, stream: torch.Stream | None = None, domain: str = "default"
    ) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
        """A decorator that makes each call a range."""

        def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
            @functools.wraps(function)
            def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
                range_id = mstx.range_start(msg, stream, domain)
                try:
                    return function(*args, **kwargs)
                finally:
                    mstx.range_end(range_id)

            return call

        return decorate


def cut_open_ranges() -> None:
    """A range that ended after its profile would write to the profile's freed memory."""
    for range_id, recorded in _open.copy().items():
        if recorded:
            _open[range_id] = None
            recorded.__exit__(None, None, None)


def _range(message: str, domain: str) -> record_function:
    if not isinstance(message, str):
        raise TypeError(f"mstx: a message must be a string, but got {type(message).__name__}")
    return record_function(message if domain == "default" else f"{domain}: {message}")
