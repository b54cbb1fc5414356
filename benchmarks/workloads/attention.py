"""Paged attention: its kernels against dense ones, and what it costs the host to drive them."""

import functools
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from benchmarks import llama
from benchmarks.harness import Context, Meter, Row, Side, Target, timed
from benchmarks.paged import Heads, LatentDecode, Problem, Prompts
from benchmarks.workloads.graphs import GatedGroup, captured, decoder

_LARGE, _SMALL = Heads(32, 8, 128), Heads(4, 2, 64)
_LAYERS = 32
_SHORT_CONTEXT = 95
_UPDATES_A_SAMPLE = 20
_MORE_THAN_IS_REMEMBERED = 1000

_row = functools.partial(Row, rounds=9, tolerance=3e-2)


def rows(context: Context) -> Iterator[Row]:
    yield from _kernel_rows(context)
    if context.engine == "cuda":  # PyTorch has no packed kernel for the CPU
        yield _ragged_row(context)
    yield _grown_row(context)
    yield from _host_rows(context)
    if context.engine == "cuda" or context.quick:
        yield _step_row(context)
    yield _memory_row(context)


def _rotation(context: Context, make: Callable[[], Callable], cache_bytes: int) -> list[Callable]:
    """Calls over so many copies of the cache that the hardware's own caches cannot serve them."""
    uncached = context.pick(cpu=2**28, cuda=2**29, quick=1)
    return [make() for _ in range(math.ceil(uncached / cache_bytes))]


def _in_turn(calls: list[Callable], count: int, **keywords: object) -> Tensor:
    for call in itertools.islice(itertools.cycle(calls), count):
        result = call(**keywords)
    return result if isinstance(result, Tensor) else result[0]


def _per_call(step: Callable[[], Tensor], count: int, device: torch.device) -> Meter:
    meter = timed(step, device)
    return Meter(lambda: meter.sample() / count, meter.output)


def _kernel_side(
    context: Context, label: str, make: Callable, cache_bytes: int, *, plain: bool = False
) -> Side:
    """Times calls inside a graph, which leaves out the host. Plain cpu has no graphs."""

    def prepare(device: torch.device) -> Meter:
        calls = _rotation(context, functools.partial(make, device), cache_bytes)
        count = len(calls) * math.ceil(context.pick(cpu=1, cuda=8, quick=2) / len(calls))
        step = functools.partial(_in_turn, calls, count)
        step()
        return _per_call(step if device.type == "cpu" else captured(step, device), count, device)

    return Side(label, prepare, plain)


def _kernel_rows(context: Context) -> Iterator[Row]:
    on_gpu = context.engine == "cuda"
    heads = context.pick(cpu=_LARGE, cuda=_LARGE, quick=_SMALL)
    side = functools.partial(_kernel_side, context)
    backends = {"flash": SDPBackend.FLASH_ATTENTION}
    if on_gpu:
        backends["cuDNN"] = SDPBackend.CUDNN_ATTENTION

    def type_of(problem: Problem) -> str:
        return "" if problem.dtype == context.dtype else ", bfloat16"

    def name_of(problem: Problem) -> str:
        return f"{problem.batch}x{problem.context}" + "-bf16" * (problem.dtype != context.dtype)

    def against_sum(problem: Problem) -> Row:
        size = problem.cache_bytes
        peer = side("plain sum", problem.plain_sum, size, plain=True)
        return _row(
            f"attention/bandwidth-{name_of(problem)}",
            f"Paged decode against a sum of as many bytes, {problem}{type_of(problem)}",
            Target("speedup", at_least=0.8),
            [
                side("npu", problem.paged, size),
                replace(peer, prepare=lambda device: Meter(peer.prepare(device).sample)),
            ],
            work=(size, "B"),
        )

    def against_dense(kind: str, problem: Problem, at_least: float, work: tuple) -> Row:
        # A prefill computes for too long to gain from a cache that is still warm.
        size = problem.cache_bytes if kind == "decode" else 2**62
        peers = [
            side(label, functools.partial(problem.dense, backend=backend), size, plain=True)
            for label, backend in backends.items()
        ]
        if kind == "decode":
            peers.append(side("GQA folded", problem.dense_folded, size, plain=True))
        return _row(
            f"attention/{kind}-{name_of(problem)}",
            f"Paged {kind}, {problem}{type_of(problem)}",
            Target("speedup", at_least=at_least),
            [side("npu", problem.paged, size), *peers],
            work=work,
        )

    for batch, length in context.pick(
        cpu=[(1, 8192), (16, 1024)],
        cuda=[(1, 32768), (16, 4096), (64, 2048), (256, 1024)],
        quick=[(2, 300)],
    ):
        for dtype in dict.fromkeys((context.dtype, torch.bfloat16)):
            problem = Problem(heads, batch, length, dtype)
            yield against_dense("decode", problem, 1, (problem.cache_bytes, "B"))
            if not on_gpu and batch > 1:
                yield against_sum(problem)

    for batch, length in context.pick(
        cpu=[(4, 512), (1, 2048)], cuda=[(16, 1024), (4, 4096), (1, 16384)], quick=[(2, 150)]
    ):
        problem = Problem(heads, batch, length, context.dtype, queries=length)
        work = (problem.causal_flop, "FLOP")
        yield against_dense("prefill", problem, 1 if on_gpu else 0.8, work)

    shape = context.pick(cpu=(16, 1024), cuda=(64, 2048), quick=(2, 300))
    problem = Problem(heads, *shape, context.dtype)
    int8_bytes = problem.cache_bytes // context.dtype.itemsize
    yield _row(
        "attention/int8",
        *context.against_peak(f"Paged decode from an int8 cache, {problem}", int8_bytes, 0.8),
        [
            side("int8", problem.paged_int8, int8_bytes),
            side(str(context.dtype).removeprefix("torch."), problem.paged, problem.cache_bytes),
        ],
        work=[(int8_bytes, "B"), (problem.cache_bytes, "B")],
        tolerance=5e-2,
    )

    shape = context.pick(cpu=(8, 2048), cuda=(64, 4096), quick=(2, 300))
    latent = LatentDecode(16, *shape, context.dtype)
    size = latent.cache_bytes
    yield _row(
        "attention/mla",
        *context.against_peak(f"Paged MLA decode, {latent}", size, 0.85),
        [side("npu", latent.paged, size), side("dense matmuls", latent.dense, size, plain=True)],
        work=(size, "B"),
    )


def _ragged_row(context: Context) -> Row:
    count, longest = context.pick(cpu=(64, 4096), cuda=(64, 4096), quick=(3, 150))
    lengths = random.Random(0).choices(range(16, longest + 1), k=count)
    prompts = Prompts(_LARGE, tuple(lengths), context.dtype)

    def side(label: str, make: Callable) -> Side:
        return Side(label, lambda device: timed(make(device), device), plain=label != "npu")

    return _row(
        "attention/prefill-ragged",
        f"Packed prefill, {count} prompts of 16 to {longest} tokens, 32/8 heads of 128",
        Target("speedup", at_least=1.2),
        [side("npu", prompts.packed), side("flash", prompts.flash), side("cuDNN", prompts.cudnn)],
        work=(prompts.causal_flop, "FLOP"),
    )


def _auto_captured(step: Callable[[], Tensor]) -> tuple["torch.npu.NPUGraph", Tensor]:
    step()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        return graph, step()


def _grown_row(context: Context) -> Row:
    heads = context.pick(cpu=_LARGE, cuda=_LARGE, quick=_SMALL)
    problem = Problem(heads, 1, context.pick(cpu=30_000, cuda=30_000, quick=300), context.dtype)
    layers = context.pick(cpu=2, cuda=_LAYERS, quick=2)

    def prepare(captured_at: int, device: torch.device) -> Meter:
        calls = _rotation(context, functools.partial(problem.paged, device), problem.cache_bytes)
        graph, out = _auto_captured(
            lambda: _in_turn(calls, layers, actual_seq_lengths_kv=[captured_at])
        )

        def step() -> Tensor:
            graph.update([{"actual_seq_lengths_kv": [problem.context]}])
            graph.replay()
            return out

        return _per_call(step, layers, device)

    return _row(
        "attention/grown",
        f"Decode in a graph captured at context {_SHORT_CONTEXT}, {problem}",
        Target("ratio", at_most=1.1),
        [
            Side("npu", functools.partial(prepare, _SHORT_CONTEXT)),
            Side("captured there", functools.partial(prepare, problem.context)),
            _kernel_side(context, "and never updated", problem.paged, problem.cache_bytes),
        ],
        work=(problem.cache_bytes, "B"),
    )


def _host_rows(context: Context) -> Iterator[Row]:
    """The contexts are so short that the kernels take less time than the host."""
    problem = Problem(context.pick(cpu=_SMALL, cuda=_LARGE, quick=_SMALL), 16, 16, context.dtype)

    def lengths() -> list[int]:
        return random.choices(range(1, problem.context + 1), k=problem.batch)

    def update(device: torch.device, *, replay_first: bool = False) -> Meter:
        graph, _ = _auto_captured(functools.partial(_in_turn, [problem.paged(device)], _LAYERS))

        def seconds() -> float:
            changes = [{"actual_seq_lengths_kv": lengths()} for _ in range(_LAYERS)]
            torch.npu.synchronize()
            if replay_first:
                graph.replay()
            start = time.perf_counter()
            graph.update(changes)
            elapsed = time.perf_counter() - start
            if not replay_first:
                graph.replay()
            return elapsed

        seconds()
        return Meter(lambda: sum(seconds() for _ in range(_UPDATES_A_SAMPLE)) / _UPDATES_A_SAMPLE)

    def eager(device: torch.device) -> Meter:
        call = problem.paged(device)
        changes = itertools.cycle([lengths() for _ in range(_MORE_THAN_IS_REMEMBERED)])
        return timed(lambda: call(actual_seq_lengths_kv=next(changes))[0], device)

    def by_hand(device: torch.device) -> Meter:
        call, graph, side = problem.paged(device), torch.npu.NPUGraph(), torch.npu.Stream()
        out = list(call())
        call = functools.partial(call.func.out, *call.args, **call.keywords, out=out)
        with torch.npu.graph(graph):
            groups = [GatedGroup(call) for _ in range(_LAYERS)]
        changes = itertools.cycle([lengths() for _ in range(_LAYERS + 1)])

        def step() -> Tensor:
            with torch.npu.stream(side):
                for group in groups:
                    group.update(side, actual_seq_lengths_kv=next(changes))
                    group.gate.record(side)
            graph.replay()
            return out[0]

        return _per_call(step, _LAYERS, device)

    update_late = functools.partial(update, replay_first=True)
    layers = f"NPUGraph.update of {_LAYERS} layers' lengths"
    for name, title, at_most, prepare in [
        ("update", layers, 100e-6, update),
        (
            "update-late",
            f"{layers}, replay first",
            None,
            update_late,
        ),
        ("eager-call", "One eager call with new lengths", 40e-6, eager),
        ("group-update", "Update of one task group by hand", 40e-6, by_hand),
    ]:
        title = f"{title}, batch {problem.batch}, host time"
        yield _row(f"attention/{name}", title, Target("absolute", at_most), [Side("npu", prepare)])


def _step_row(context: Context) -> Row:
    shape = context.pick(cpu=llama.TINY, cuda=llama.LLAMA_3_2_1B, quick=llama.TINY)
    heads = Heads(shape.heads, shape.kv_heads, shape.head_size)
    problem = Problem(heads, 1, shape.context // 2, context.dtype)

    def prepare(device: torch.device, *, is_gated: bool) -> Meter:
        _, model = decoder(shape, device, context.dtype)
        groups: list[GatedGroup] = []

        def attend(paged: functools.partial, query: Tensor, *_: Tensor) -> Tensor:
            query = query[:, :, 0]
            out = [torch.empty_like(query), query.new_empty(1)]
            call = functools.partial(
                paged.func.out, query, *paged.args[1:], **paged.keywords, out=out
            )
            if is_gated and torch.npu.is_current_stream_capturing():
                groups.append(GatedGroup(call))
            else:
                call()
            return out[0].view(1, 1, -1)

        layers = [functools.partial(attend, problem.paged(device)) for _ in model.blocks]
        token, side = torch.ones(1, 1, dtype=torch.long, device=device), torch.npu.Stream()
        forward = functools.partial(model, token, token[0], layers)
        forward()
        replay = captured(forward, device)
        lengths = itertools.cycle([problem.context, problem.context - 1])

        def step() -> Tensor:
            torch.npu.current_stream().synchronize()
            logits, length = replay(), next(lengths)
            with torch.npu.stream(side):
                for group in groups:
                    group.update(side, actual_seq_lengths_kv=[length])
                    group.gate.record(side)
            return logits

        return timed(step, device)

    return _row(
        "attention/step-by-hand",
        f"A decode step of {shape}, replayed first and updated by hand",
        Target("ratio", at_most=1.15),
        [
            Side("npu", functools.partial(prepare, is_gated=True)),
            Side("without gates", functools.partial(prepare, is_gated=False)),
        ],
    )


def _memory_row(context: Context) -> Row:
    length = context.pick(cpu=4096, cuda=16384, quick=150)
    heads = context.pick(cpu=_LARGE, cuda=_LARGE, quick=_SMALL)
    problem = Problem(heads, 1, length, context.dtype, queries=length)

    def extra_bytes(call: Callable) -> float:
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        call()
        return torch.npu.max_memory_allocated() - before

    def prepare(device: torch.device) -> Meter:
        return Meter(functools.partial(extra_bytes, problem.paged(device)))

    return Row(
        "attention/memory",
        f"Peak memory of a paged prefill beyond its inputs, {problem}",
        Target("ratio", at_most=1.25),
        [Side("npu", prepare), Side("its output", lambda _: Meter(lambda: problem.output_bytes))],
        unit="B",
        rounds=1,
    )
