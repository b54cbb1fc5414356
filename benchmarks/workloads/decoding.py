"""Whole decode steps as resident kernels, against the peak bandwidth of a GPU's memory."""

import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import torch
from torch import nn

from benchmarks import unmodified
from benchmarks.harness import Context, Meter, Row, Side, Target, timed
from benchmarks.unmodified import CONTEXT, LLAMA_1B, LLAMA_8B, QWEN2_7B, QWEN3_1_7B, Model
from benchmarks.workloads import graphs

# For each batch, the share of the peak to reach.
_SHARES = {
    ("llama-1b", LLAMA_1B): {1: 0.8, 2: 0.72, 4: 0.72, 8: 0.72, 16: 0.72, 32: 0.65},
    ("qwen3-1.7b", QWEN3_1_7B): {1: 0.72},
    ("qwen2-7b", QWEN2_7B): {1: 0.85, 8: 0.8},
    ("llama-8b", LLAMA_8B): {1: 0.85, 8: 0.8},
}
# With random weights in bfloat16, eager code is itself 3% to 5% from float32.
_TOLERANCE = 0.1
_INT8_TOLERANCE = 0.25  # each such difference moves some activations by a whole step of int8
_CACHES = ("ANYNPU_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def _optimize(graph: object) -> None:
    graph.super_kernel_optimize()


@functools.lru_cache(1)  # a model's rows follow each other
def _built(model: Model, device: torch.device) -> nn.Module:
    return model.build(device)


def _unmodified(model: Model, batch: int, how: str, device: torch.device) -> Meter:
    built, transform = _built(model, device), None
    if how == "max-autotune":
        torch.compiler.reset()
        # Its own graphs are left out, since this one is captured around it.
        transform = functools.partial(
            torch.compile, mode="max-autotune-no-cudagraphs", dynamic=False
        )
    torch.manual_seed(0)
    step = unmodified.decode_step(built, batch, transform=transform)
    step()
    return timed(
        graphs.captured(step, device, _optimize if how == "super kernel" else None), device
    )


def _with_operators(batch: int, quantized: bool, fused: bool, device: torch.device) -> Meter:
    from benchmarks.ascend_llama import Decoder

    decoder, lengths = Decoder(LLAMA_1B, batch, quantized=quantized), [CONTEXT] * batch
    decoder(lengths)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        logits = decoder(lengths)
    if fused:
        _optimize(graph)

    def step() -> torch.Tensor:
        graph.update([{"actual_seq_lengths_kv": lengths}])
        graph.replay()
        return logits

    return timed(step, device)


def _against_peak(
    context: Context, name: str, title: str, size: int, share: float, sides: list[Side]
) -> Row:
    title, target = context.against_peak(title, size, share)
    return Row(
        f"decoding/{name}", title, target, sides, work=(size, "B"), rounds=7, tolerance=_TOLERANCE
    )


def _against_captured(name: str, title: str, sides: list[Side], tolerance: float) -> Row:
    target = Target("speedup", at_least=1.4)
    return Row(f"decoding/{name}", title, target, sides, rounds=7, tolerance=tolerance)


def _sides_with_operators(batch: int, quantized: bool) -> list[Side]:
    return [
        Side(label, functools.partial(_with_operators, batch, quantized, fused))
        for label, fused in (("super kernel", True), ("as captured", False))
    ]


def print_seconds_to_optimize(cache: str) -> None:
    """For a new process. The native core still comes from the usual cache."""
    import torch_npu  # noqa: F401

    step = unmodified.decode_step(LLAMA_1B.build(torch.device("npu")), 1)
    step()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        step()
    os.environ.update(dict.fromkeys(_CACHES, cache))
    start = time.perf_counter()
    _optimize(graph)
    print(time.perf_counter() - start)


def _optimizing(is_warm: bool, _: torch.device) -> Meter:
    def seconds() -> float:
        code = f"import sys, {__name__} as it; it.print_seconds_to_optimize(sys.argv[1])"
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", code, cache]
            return [float(subprocess.check_output(command)) for _ in range(1 + is_warm)][-1]

    return Meter(seconds)


def rows(context: Context) -> Iterator[Row]:
    if context.engine != "cuda" or context.quick:
        return
    for (name, model), shares in _SHARES.items():
        for batch, share in shares.items():
            sides = [
                Side(how, functools.partial(_unmodified, model, batch, how), plain=bool(position))
                for position, how in enumerate(("super kernel", "CUDAGraph", "max-autotune"))
            ]
            title, size = f"{model.name}, batch {batch}", model.bytes_of_a_step(batch)
            yield _against_peak(context, f"{name}-{batch}", title, size, share, sides)
    title = f"{LLAMA_1B.name} with torch_npu's operators and updates"
    for batch in (1, 8):
        size, share = LLAMA_1B.bytes_of_a_step(batch), _SHARES["llama-1b", LLAMA_1B][batch]
        sides = _sides_with_operators(batch, quantized=False)
        yield _against_peak(
            context, f"operators-{batch}", f"{title}, batch {batch}", size, share, sides
        )
    yield _against_captured(
        "w8a8", f"{title}, W8A8, batch 1", _sides_with_operators(1, True), _INT8_TOLERANCE
    )
    experts = dataclasses.replace(unmodified.QWEN3_30B_A3B, layers=8)
    sides = [
        Side(how, functools.partial(_unmodified, experts, 1, how))
        for how in ("super kernel", "as captured")
    ]
    yield _against_captured(
        "moe", f"{experts.layers} layers of {experts.name}, batch 1", sides, _TOLERANCE
    )
    for name, at_most in (("cold", 30), ("warm", 3)):
        title = f"Optimising {LLAMA_1B.name} in a new process, with a {name} cache"
        side = Side("npu", functools.partial(_optimizing, name == "warm"))
        yield Row(f"decoding/{name}", title, Target("absolute", at_most=at_most), [side], rounds=1)
