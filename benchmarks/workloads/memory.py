"""Peak memory, read from outside npu's own statistics and in the same way on both sides."""

import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks import llama
from benchmarks.harness import Context, Meter, Row, Target, against_plain

_STEPS = 3  # the optimiser's state appears in the first, and cached blocks are reused from then on


def _process_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", status)[1])


def _peak_resident_growth(work: Callable[[], None]) -> int:
    before = _process_bytes("VmRSS")
    work()
    return _process_bytes("VmHWM") - before


def _peak_reserved_on_gpu(work: Callable[[], None]) -> int:
    torch.cuda.init()
    work()
    return torch.cuda.max_memory_reserved(0)


def rows(context: Context) -> Iterator[Row]:
    peak_of = {"cpu": _peak_resident_growth, "cuda": _peak_reserved_on_gpu}[context.engine]
    shape = context.pick(cpu=llama.SMALL, cuda=llama.MEDIUM, quick=llama.TINY)

    def row(name: str, title: str, make_step: Callable[..., llama.Step], batch: int) -> Row:
        def work(device: torch.device) -> None:
            step = make_step(shape, device, context.dtype, batch)
            for _ in range(_STEPS):
                step()

        def prepare(device: torch.device) -> Meter:
            return Meter(functools.partial(peak_of, functools.partial(work, device)))

        return Row(
            f"memory/{name}",
            f"Peak memory of {title}, {shape}, batch {batch}",
            Target("ratio", at_most=1.05),
            against_plain(prepare),
            unit="B",
            rounds=context.pick(cpu=3, cuda=1, quick=1),  # CUDA's allocator is deterministic
            fresh_processes=True,
        )

    batch = context.pick(cpu=64, cuda=16, quick=2)
    yield row("decode", "prefill and decode", llama.decode_step, batch)
    yield row("train", "training", llama.training_step, context.pick(cpu=16, cuda=4, quick=2))
