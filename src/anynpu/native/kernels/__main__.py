"""Builds the kernels ahead of their first use, if the engine is cpu."""

from anynpu import engines
from anynpu.native import kernels

if engines.is_selected() and engines.current().name == "cpu":
    kernels.load()
