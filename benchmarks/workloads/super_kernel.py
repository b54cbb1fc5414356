"""Graphs after `super_kernel_optimize`, against the same graphs as they were captured."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks import llama
from benchmarks.harness import Context, Meter, Row, Side, Target, timed
from benchmarks.paged import BLOCK_SIZE
from benchmarks.workloads import graphs

_CHAIN_OPERATORS = 18


def optimize(graph: object) -> None:
    graph.super_kernel_optimize({"early_start": 1})


def _replayed(
    make: Callable[[torch.device], llama.Step], fused: bool, device: torch.device
) -> Meter:
    step = make(device)
    step()
    return timed(graphs.captured(step, device, optimize if fused else None), device)


def _sides(make: Callable[[torch.device], llama.Step], context: Context) -> list[Side]:
    """Plain cpu has no graphs."""
    on_gpu = context.engine == "cuda"
    peer = "CUDAGraph" if on_gpu else "as captured"
    return [
        Side("super kernel", functools.partial(_replayed, make, True)),
        Side(peer, functools.partial(_replayed, make, False), plain=on_gpu),
    ]


def _chain(size: int, device: torch.device) -> llama.Step:
    a, b = torch.rand(2, size).to(device).unbind()

    def step() -> Tensor:
        x = a
        for _ in range(_CHAIN_OPERATORS // 6):
            x = (torch.relu(x * a + b) - a).abs() * 0.5
        return x

    return step


def paged_step(model: llama.Llama, fused: bool) -> llama.Step:
    """A decode step whose attention gets its length from `update`, before each replay."""
    shape, length, device = model.shape, model.shape.context // 2, model.cos.device
    blocks = math.ceil(shape.context / BLOCK_SIZE)
    table = torch.arange(blocks, dtype=torch.int32, device=device)[None]
    token, position = torch.tensor([[1]], device=device), torch.tensor([length], device=device)
    pool = torch.randn(blocks, BLOCK_SIZE, shape.kv_heads, shape.head_size).to(model.cos)

    def attend(pools: list[Tensor], *heads: Tensor) -> Tensor:
        query, key, value = (each[:, :, 0] for each in heads)
        torch.ops.npu._npu_reshape_and_cache(key, value, *pools, position)
        out, _ = torch.ops.npu.npu_fused_infer_attention_score(
            query,
            *(each.flatten(2) for each in pools),
            input_layout="TND",
            num_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            scale=shape.head_size**-0.5,
            block_table=table,
            block_size=BLOCK_SIZE,
            actual_seq_lengths=[1],
            actual_seq_lengths_kv=[length + 1],
        )
        return out.view(1, 1, -1)

    layers = [functools.partial(attend, [pool.clone(), pool.clone()]) for _ in model.blocks]
    model(token, position, layers)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        logits = model(token, position, layers)
    if fused:
        optimize(graph)

    def step() -> Tensor:
        graph.update([{"actual_seq_lengths_kv": [length + 1]}])
        graph.replay()
        return logits

    return step


def _decode_rows(context: Context) -> Iterator[Row]:
    on_gpu = context.engine == "cuda"
    shape = context.pick(cpu=llama.SMALL, cuda=llama.LLAMA_3_2_1B, quick=llama.TINY)

    def model_on(device: torch.device) -> llama.Llama:
        _, model = graphs.decoder(shape, device, context.dtype)
        torch.manual_seed(0)  # whether or not that drew the weights just now
        return model

    def decode(batch: int, device: torch.device) -> llama.Step:
        return llama.decode_step_of(model_on(device), batch)

    def row(name: str, title: str, target: Target, sides: list[Side], **more: object) -> Row:
        return Row(f"super-kernel/{name}", title, target, sides, tolerance=3e-2, **more)

    def speedup(on_cuda: float) -> Target:
        return Target("speedup", at_least=on_cuda if on_gpu else 1)

    title, sides = f"Decode step, {shape}", _sides(functools.partial(decode, 1), context)
    yield row("decode", title, speedup(1.6), sides)
    if context.quick:  # each row takes many seconds to compile
        return
    batched = _sides(functools.partial(decode, 32), context)
    yield row("decode-32", f"{title}, batch 32", speedup(1.2), batched)

    def paged(fused: bool, device: torch.device) -> Meter:
        return timed(paged_step(model_on(device), fused), device)

    both = [
        Side("super kernel", functools.partial(paged, True)),
        Side("as captured", functools.partial(paged, False)),
    ]
    yield row("paged", f"{title}, with updatable paged attention", speedup(1.4), both)


def rows(context: Context) -> Iterator[Row]:
    yield from _decode_rows(context)
    size = context.pick(cpu=2**21, cuda=2**24, quick=64)
    yield Row(
        "super-kernel/chain",
        f"{_CHAIN_OPERATORS} pointwise operators on {size} elements",
        Target("speedup", at_least=3),
        _sides(functools.partial(_chain, size), context),
    )
    if context.quick:
        return
    yield Row(
        "super-kernel/small",
        f"{graphs.SMALL_OPERATORS} small operators",
        Target("speedup", at_least=1),
        _sides(graphs.small_operators, context),
    )
