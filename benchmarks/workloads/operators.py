"""torch_npu's own operators: against eager PyTorch, against a copy, and attention for training."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_npu
from benchmarks import serving
from benchmarks.harness import Context, Meter, Row, Side, Target, timed
from benchmarks.operators import HEAD, Inputs, Pair, pairs

_AS_FAST = Target("ratio", at_most=1.1)
_SHARE_OF_COPY = 0.75

_row = functools.partial(Row, rounds=9, tolerance=3e-2)


def rows(context: Context) -> Iterator[Row]:
    count, width = context.pick(cpu=(2048, 1024), cuda=(16384, 4096), quick=(512, 128))
    for pair in pairs(count, width, context.dtype.itemsize):
        title = f"{pair.name.removesuffix('-train')}{', with backward' * pair.trains}, {pair.size}"
        sides = [_side(context, pair), _side(context, pair, plain=True)]
        yield _row(f"operators/{pair.name}", title, _AS_FAST, sides)
        if pair.traffic and context.engine == "cuda":
            yield _against_copy(pair, sides[0], int(pair.traffic * count * width))
    yield from _serving_rows(context)
    yield from _attention_rows(context)


def _serving_rows(context: Context) -> Iterator[Row]:
    """What eager code loses for want of a kernel that fuses the whole definition."""
    tokens, width = context.pick(cpu=(512, 4096), cuda=(8192, 7168), quick=(16, 128))

    def prepare(call: serving.Call, compiles: bool, device: torch.device) -> Meter:
        inputs = _placed(call.inputs, device, torch.bfloat16)
        function = torch.compile(call.function, dynamic=False) if compiles else call.function
        return timed(functools.partial(function, *inputs), device)

    for call in serving.calls(tokens, width):
        yield _row(
            f"serving-operators/{call.name}",
            f"{call.name} against its compiled definition, {tokens} tokens in bfloat16",
            Target("ratio", at_most=1.5),
            [
                Side(label, functools.partial(prepare, call, label == "compiled"))
                for label in ("eager", "compiled")
            ],
        )


def _placed(inputs: Inputs, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    return [t.to(device, dtype if t.dtype == torch.float64 else t.dtype) for t in inputs()]


def step_of(pair: Pair, plain: bool, device: torch.device, dtype: torch.dtype) -> Callable:
    inputs = _placed(pair.inputs, device, dtype)
    function = pair.plain if plain else pair.ours
    if not pair.trains:
        return functools.partial(function, *inputs)
    # Rotary tables are not learnt.
    leaves = [t.requires_grad_() for t in inputs if t.is_floating_point() and t.shape[:1] != (1,)]
    return _training(functools.partial(function, *inputs), leaves)


def _training(forward: Callable[[], Tensor], leaves: list[Tensor]) -> Callable[[], Tensor]:
    grad = forward().detach().sin()
    return lambda: torch.autograd.grad(forward(), leaves, grad)[0]


def _side(context: Context, pair: Pair, plain: bool = False) -> Side:
    def prepare(device: torch.device) -> Meter:
        return timed(step_of(pair, plain, device, context.dtype), device)

    return Side("plain" if plain else "npu", prepare, plain)


def _against_copy(pair: Pair, ours: Side, traffic: int) -> Row:
    """The copy moves as many bytes as the operator must, half of them each way."""

    def copy(device: torch.device) -> Meter:
        source, target = torch.zeros(2, traffic // 2, dtype=torch.uint8, device=device)
        return Meter(timed(lambda: target.copy_(source), device).sample)

    return _row(
        f"bandwidth/{pair.name}",
        f"{pair.name}, {pair.size}",
        Target("speedup", at_least=_SHARE_OF_COPY),
        [ours, Side("copy", copy, plain=True)],
        work=(traffic, "B"),
    )


def _attention_rows(context: Context) -> Iterator[Row]:
    heads, key_heads = context.pick(cpu=(8, 2), cuda=(32, 8), quick=(2, 1))

    def step(batch: int, length: int, device: torch.device, trains: bool = True) -> Callable:
        shapes = [(batch, length, each, HEAD) for each in (heads, key_heads, key_heads)]
        leaves = [
            torch.randn(each).to(device, context.dtype).requires_grad_(trains) for each in shapes
        ]
        template = torch.ones(2048, 2048, dtype=torch.bool, device=device).triu_(1)
        options = {"atten_mask": template, "sparse_mode": 3, "scale": HEAD**-0.5}

        def forward() -> Tensor:
            if device.type == "npu":
                return torch_npu.npu_fusion_attention(*leaves, heads, "BSND", **options)[0]
            inputs = (each.transpose(1, 2) for each in leaves)
            out = F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
            return out.transpose(1, 2)

        return _training(forward, leaves) if trains else forward

    def timing(name: str, batch: int, length: int, trains: bool, target: Target) -> Row:
        def prepare(device: torch.device) -> Meter:
            return timed(step(batch, length, device, trains), device)

        # The causal half of two products, and of five more in the backward pass.
        flop = (7 if trains else 2) * batch * heads * length**2 * HEAD
        return _row(
            f"training-attention/{name}-{batch}x{length}",
            f"Causal npu_fusion_attention{', with backward' * trains}, {batch} x {length}, "
            f"{heads} and {key_heads} heads",
            target,
            [Side("npu", prepare), Side("plain", prepare, plain=True)],
            work=(flop, "FLOP"),
        )

    sizes = context.pick(cpu=[(2, 1024)], cuda=[(16, 1024), (4, 4096), (1, 16384)], quick=[(1, 64)])
    for batch, length in sizes:
        yield timing("step", batch, length, True, Target("ratio", at_most=1))
        yield timing("forward", batch, length, False, Target("ratio", at_most=1))

    def peak(length: int, device: torch.device) -> Meter:
        call = step(1, length, device)

        def extra_bytes() -> float:
            torch.npu.reset_peak_memory_stats()
            before = torch.npu.memory_allocated()
            call()
            return torch.npu.max_memory_allocated() - before

        return Meter(extra_bytes)

    short = context.pick(cpu=512, cuda=8192, quick=64)
    yield Row(
        "training-attention-memory/growth",
        f"Peak memory of a step of npu_fusion_attention, at {4 * short} tokens against {short}",
        Target("ratio", at_most=4.4),
        [Side(f"{each} tokens", functools.partial(peak, each)) for each in (4 * short, short)],
        unit="B",
        rounds=1,
    )
