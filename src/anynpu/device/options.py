"""Switches that tune a card and leave its results alone. Here they are only remembered."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(slots=True)
class _Config:
    allow_internal_format: bool = False


config = _Config()
_jit_compile = False


def set_compile_mode(jit_compile: bool = False) -> None:
    global _jit_compile
    _jit_compile = jit_compile


def is_jit_compile_false() -> bool:
    return not _jit_compile


def set_option(option: Mapping[str, object]) -> None:
    if not isinstance(option, dict):
        raise TypeError(f"set_option takes a dict, but got {type(option).__name__}")
