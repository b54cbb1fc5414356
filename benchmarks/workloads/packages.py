"""AOTInductor packages, against the engine's own package of the same model."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks import llama
from benchmarks.harness import Context, Meter, Row, Target, against_plain, timed

Example = tuple[nn.Module, tuple[Tensor, ...]]

# Prints the seconds and bytes of one load. The import of Inductor and the device's start are not
# part of it, and PyTorch's trial of vector instruction sets, a process for each, is skipped.
# Memory is the process's peak on the host, and on cuda also what the GPU has in use.
_MEASURE_A_LOAD = """
import re, sys, time, torch, torch_npu, torch._inductor.package, torch._inductor.codecache
path, device, engine = sys.argv[1:]
def memory(field):
    host = 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
    return host - (torch.cuda.mem_get_info()[0] if engine == "cuda" else 0)
torch.ones(1, device=device).item()
torch._inductor.cpu_vec_isa.VecISA.check_build = lambda *_: True
torch._inductor.codecache.get_device_information(engine)
open("/proc/self/clear_refs", "w").write("5")
before, start = memory("VmRSS"), time.perf_counter()
model = torch._inductor.aoti_load_package(path)
print(time.perf_counter() - start, memory("VmHWM") - before)
"""


@functools.cache
def _folder() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def _tiny(context: Context) -> Example:
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU()), (torch.randn(1, 16, dtype=context.dtype),)


def _shape(context: Context) -> llama.Shape:
    return context.pick(cpu=llama.SMALL, cuda=llama.MEDIUM, quick=llama.TINY)


def _transformer(context: Context) -> Example:
    shape = _shape(context)
    tokens = torch.randint(shape.vocabulary, (1, shape.context // 2))
    return llama.Llama(shape), (tokens, torch.arange(tokens.shape[1]))


# Each side's process compiles a model once, for all its rows.
_packages: dict[Callable[[Context], Example], tuple[str, tuple[Tensor, ...]]] = {}


def _package(
    make: Callable[[Context], Example], context: Context, device: torch.device
) -> tuple[str, tuple[Tensor, ...]]:
    if make not in _packages:
        model, inputs = make(context)
        inputs = tuple(each.to(device) for each in inputs)
        path = os.path.join(_folder().name, f"{make.__name__}.pt2")
        with torch.no_grad():
            exported = torch.export.export(model.to(device, context.dtype), inputs)
            torch._inductor.aoti_compile_and_package(exported, package_path=path)
        _packages[make] = path, inputs
    return _packages[make]


def rows(context: Context) -> Iterator[Row]:
    def run(make: Callable[[Context], Example], device: torch.device) -> Meter:
        path, inputs = _package(make, context, device)
        # Python's flattening of the arguments is PyTorch's, and would hide a few microseconds.
        loader = torch._inductor.aoti_load_package(path).loader
        return timed(lambda: loader.run(list(inputs))[0], device)

    def load(figure: int, device: torch.device) -> Meter:
        path, _ = _package(_transformer, context, device)
        command = [sys.executable, "-c", _MEASURE_A_LOAD, path, device.type, context.engine]
        return Meter(lambda: float(subprocess.check_output(command).split()[figure]))

    shape, tolerance = _shape(context), 1e-4 if context.dtype == torch.float32 else 3e-2
    yield Row(
        "packages/tiny",
        "A package's run, one linear layer of 16",
        Target("excess", at_most=5e-6),
        against_plain(functools.partial(run, _tiny)),
        tolerance=tolerance,
    )
    yield Row(
        "packages/transformer",
        f"A package's run, {shape}, {shape.context // 2} tokens",
        Target("ratio", at_most=1.03),
        against_plain(functools.partial(run, _transformer)),
        tolerance=tolerance,
    )
    for figure, (name, unit, rounds) in enumerate([("time", "s", 5), ("memory", "B", 1)]):
        yield Row(
            f"packages/load-{name}",
            f"Loading a package in a new process: {name}, {shape}",
            Target("ratio", at_most=1.1),
            against_plain(functools.partial(load, figure)),
            unit=unit,
            rounds=rounds,
        )
