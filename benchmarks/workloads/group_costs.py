"""What shape groups cost at run time and in compiling, and what a whole model gains."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import Context, Meter, Row, Side, Target, against_plain, timed
from benchmarks.workloads.demo import untrained_model

_CHOICES = 10**6
_TIME_CHOICES = """
#include <chrono>
#include <cstdio>
#include <stdexcept>
volatile uint32_t sink;
void choose(int64_t x, int64_t r) {{
{choice}
    sink = grouped_variant + grid_0 + grid_1 + grid_2;
}}
int main() {{
    auto start = std::chrono::steady_clock::now();
    for (uint32_t i = 0, bits = 1; i < {count}; ++i, bits = bits * 1664525 + 1013904223) {{
        choose(1 << (bits >> 28), 1 << (bits >> 24 & 15));
    }}
    printf("%g", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}}
"""
_TIME_A_COMPILATION = """
import sys, time, torch, torch_npu, torch._inductor.compile_fx
from benchmarks import llama
shape = llama.Shape(1, 1024, 16, 4, 4096, 4096, 1024)
model = llama.Llama(shape).requires_grad_(False).to(sys.argv[1])
tokens, positions = (torch.arange(200, device=sys.argv[1]) for _ in range(2))
start = time.perf_counter()
torch.compile(model, fullgraph=True, dynamic=True)(tokens.repeat(3, 1), positions).sum().item()
print(time.perf_counter() - start)
"""


def rows(context: Context) -> Iterator[Row]:
    for language, most, prepare in (("Python", 3e-6, _in_python), ("C++", 1e-6, _in_cpp)):
        title = f"Choosing a group of a kernel with two dynamic axes, in {language}"
        name = f"groups/choice-{language.lower().replace('++', 'pp')}"
        yield Row(name, title, Target("absolute", most), [Side("npu", prepare)], rounds=5)
    if context.quick:  # a compilation has no small size
        return
    for name, most, rounds in (("cold", 3, 1), ("warm", 1.1, 3)):
        yield Row(
            f"groups/compile-{name}",
            f"Compiling a Llama layer with dynamic batch and length in a new process, {name}",
            Target("ratio", at_most=most),
            against_plain(functools.partial(_compile_time, name == "warm")),
            rounds=rounds,
        )
    for shape in [(2, 8), context.pick(cpu=(4, 256), cuda=(16, 2048), quick=(2, 8))]:
        yield Row(
            "groups/transformer-{}x{}".format(*shape),
            "Four layers of SmolLM2-135M, compiled at 2 x 100 and run at {} x {}".format(*shape),
            Target("speedup"),
            against_plain(functools.partial(_transformer, context.dtype, shape)),
            tolerance=3e-2,
        )


def _plan() -> Any:
    """That of a reduction with two dynamic axes, which has the most groups."""
    from anynpu.compiler.groups.cuda import candidates
    from anynpu.compiler.groups.cuda.description import Description, Group
    from anynpu.compiler.groups.features import Feature, group_count
    from anynpu.compiler.groups.plan import Plan

    features = [
        Feature("outer", "outer_product", ("x",), candidates.OUTER_BUCKETS),
        Feature("reduction", "reduction_product", ("r0_",), candidates.REDUCTION_BUCKETS),
    ]
    variants = {"v0": {"XBLOCK": 1, "R0_BLOCK": 4096, "RSPLIT": 128}}
    groups = {group: Group({"v0": group + 1}, None) for group in range(group_count(features))}
    description = Description(
        "", features, {"x": 0, "r0_": 1}, ["r0_", "x"], None, variants, groups
    )
    return Plan.parse(description.plan(dict.fromkeys(groups, "v0"), {}))


def _in_python(_: torch.device) -> Meter:
    choose, nothing = functools.partial(_plan().choose, (300, 5000)), torch.zeros(1)
    return timed(lambda: choose() and nothing, nothing.device)


def _in_cpp(_: torch.device) -> Meter:
    from anynpu.compiler.groups import cpp_switch

    choice = "\n".join(cpp_switch.choose(_plan(), ["x", "r"], "132"))
    folder = tempfile.TemporaryDirectory()
    command = ["c++", "-O1", "-xc++", "-", "-o", Path(folder.name, "choose")]
    source = _TIME_CHOICES.format(choice=choice, count=_CHOICES)
    subprocess.run(command, input=source, text=True, check=True)
    return Meter(lambda: float(subprocess.check_output(Path(folder.name, "choose"))) / _CHOICES)


def _compile_time(is_warm: bool, device: torch.device) -> Meter:
    folder = tempfile.TemporaryDirectory()

    def seconds() -> float:
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": folder.name, "CCACHE_DISABLE": "1"}
        environment.pop("TRITON_CACHE_DIR", None)
        command = [sys.executable, "-c", _TIME_A_COMPILATION, device.type]
        return float(subprocess.check_output(command, env=environment))

    if is_warm:
        seconds()
    return Meter(seconds)


@functools.cache
def _compiled_transformer(dtype: torch.dtype, device: torch.device) -> Callable[[Tensor], Tensor]:
    model = untrained_model(num_hidden_layers=4).model.requires_grad_(False).to(device, dtype)
    fast = torch.compile(lambda tokens: model(tokens, use_cache=False).last_hidden_state)
    first = torch.zeros(2, 100, dtype=torch.long, device=device)
    torch._dynamo.mark_dynamic(first, [0, 1])
    fast(first)
    return fast


def _transformer(dtype: torch.dtype, shape: tuple[int, int], device: torch.device) -> Meter:
    fast = _compiled_transformer(dtype, device)
    tokens = torch.arange(shape[0] * shape[1], device=device).view(shape)
    return timed(lambda: fast(tokens), device)
