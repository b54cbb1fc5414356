"""torch.compile with Inductor, once compiling is over."""

import functools
from collections.abc import Iterator

import torch

from benchmarks.harness import Context, Row, Target
from benchmarks.workloads import transformer


def rows(context: Context) -> Iterator[Row]:
    compile_whole = functools.partial(torch.compile, fullgraph=True, dynamic=False)
    return transformer.step_rows(context, "compiled", Target("ratio", at_most=1.05), compile_whole)
