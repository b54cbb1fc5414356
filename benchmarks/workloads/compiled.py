"""torch.compile with Inductor, once compiling is over."""

import functools
from collections.abc import Iterator

import torch

from benchmarks.harness import Context, Row, Target
from benchmarks.workloads import transformer


def rows(context: Context) -> Iterator[Row]:
    compile_whole = functools.partial(torch.compile, fullgraph=True, dynamic=False)
    yield from transformer.step_rows(
        context, "compiled", Target("ratio", at_most=1.05), compile_whole
    )
    if context.engine == "cuda":  # the peer has graphs only there
        with_graphs = functools.partial(compile_whole, mode="reduce-overhead")
        yield from transformer.step_rows(context, "reduce-overhead", Target("ratio"), with_graphs)
