"""Small eager operators, where the cost of forwarding each one to the engine shows most."""

import functools
import operator
from collections.abc import Iterator

import torch

from benchmarks.harness import Context, Meter, Row, Target, against_plain, timed
from benchmarks.workloads import transformer


def add(device: torch.device) -> Meter:
    left, right = torch.randn(16).to(device), torch.randn(16).to(device)
    # A lambda's own cost would flatter the ratio.
    return timed(functools.partial(operator.add, left, right), device)


def rows(context: Context) -> Iterator[Row]:
    target = Target("ratio", at_most=1.4)
    yield Row("eager/add", "Eager add of 16 elements", target, against_plain(add))
    yield from transformer.step_rows(context, "eager", Target("ratio", at_most=1.15))
