"""Helpers for tests that need several devices."""

from anynpu.testing.distributed import init_pg, with_comms
from anynpu.testing.skips import skipIfUnsupportMultiNPU

__all__ = ["init_pg", "skipIfUnsupportMultiNPU", "with_comms"]
