"""What is measured. Each module is a group of rows, and yields them from `rows(context)`."""

from collections.abc import Iterator

from benchmarks.harness import Context, Row
from benchmarks.workloads import (
    attention,
    compiled,
    decoding,
    demo,
    distributed,
    eager,
    graphs,
    groups,
    kernels,
    llama_cpp,
    memory,
    narrow,
    operators,
    packages,
    padded_kernels,
    startup,
    strict,
    super_kernel,
    user_kernels,
)

GROUPS = (
    eager,
    kernels,
    narrow,
    compiled,
    groups,
    graphs,
    super_kernel,
    decoding,
    llama_cpp,
    attention,
    operators,
    user_kernels,
    padded_kernels,
    packages,
    distributed,
    demo,
    strict,
    memory,
    startup,
)


def rows(context: Context) -> Iterator[Row]:
    for group in GROUPS:
        yield from group.rows(context)
