"""Measures and reports rows, and knows none of them. These are the names that workloads use."""

from benchmarks.harness.meters import Meter, timed
from benchmarks.harness.rows import Context, Row, Side, Target, against_plain

__all__ = ["Context", "Meter", "Row", "Side", "Target", "against_plain", "timed"]
