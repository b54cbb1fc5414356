"""Profiles a running job whenever its settings are saved."""

from anynpu.profiler.dynamic import init, start, step

__all__ = ["init", "start", "step"]
