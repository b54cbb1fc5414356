"""The compilation under way, if its kernels are to be grouped."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from anynpu.compiler import config
from anynpu.compiler.groups.report import Note


class Settings(NamedTuple):
    templates: tuple[str, ...]
    memory_ratio: float
    processors: int


class Session(NamedTuple):
    settings: Settings
    notes: list[Note]

    def refusal(self, template: str) -> str | None:
        allowed = template in self.settings.templates
        return None if allowed else f"symbolic_group_allow_templates lacks {template!r}"


_under_way: ContextVar[Session | None] = ContextVar("shape_groups", default=None)
current = _under_way.get


def settings() -> Settings | None:
    """All that generated code depends on, or None if shape groups are off."""
    if not config.enable_symbolic_shape_group_autotune:
        return None
    return Settings(
        tuple(config.symbolic_group_allow_templates),
        config.checked_memory_ratio(config.symbolic_group_max_benchmark_memory_ratio),
        config.num_vector_core,
    )


@contextlib.contextmanager
def grouping() -> Iterator[list[Note]]:
    """Groups the kernels that Inductor generates in the block, and gathers a note on each."""
    notes: list[Note] = []
    token = _under_way.set(Session(given, notes) if (given := settings()) else None)
    try:
        yield notes
    finally:
        _under_way.reset(token)
