"""The time for a token of a real model, with and without ANYNPU_SUPER_KERNEL=1.

Each setting has an engine in a process of its own. They take turns, so both meet the same load.
"""

import functools
import multiprocessing
import os
import statistics
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
import transformers
from vllm import LLM, SamplingParams

from programs.serving import checks, host_time
from programs.serving.server import MODEL

_ROUNDS, _KEPT, _TOKENS = 20, 5, 32
# Logits near 30 are rounded to eighths in bfloat16, and 30 layers add to that.
_TOLERANCE = 0.6
_PROMPT = "The history of the printing press begins"
_OPTIONS = checks.SMALL | {
    "max_num_seqs": 1,
    "skip_tokenizer_init": False,
    # Compiling takes over a minute for each engine, and `make serve` does without it too.
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
}


@dataclass
class _Setting:
    process: ProcessPoolExecutor
    error: float
    medians: list[float] = field(default_factory=list)
    samples: list[Counter[str]] = field(default_factory=list)

    def take_turn(self) -> None:
        median, periods = self.process.submit(_measure).result()
        print(f"{median * 1e3:.1f} ms, {dict(periods)}, load {os.getloadavg()[0]:.1f}", flush=True)
        self.medians.append(median)
        self.samples.append(periods)

    def summary(self) -> str:
        """Of the fastest answers. With a core taken, threads that spin are many times slower."""
        seconds = statistics.median(sorted(self.medians)[:_KEPT])
        periods = sum(sorted(self.samples, key=Counter.total)[:_KEPT], Counter())
        host = periods["ours"] + periods["theirs"]
        host_seconds = host * host_time.PERIOD / (_KEPT * (_TOKENS - 1))
        return (
            f"{seconds * 1e3:.1f} ms (host {host_seconds * 1e3:.1f} ms, "
            f"{periods['ours'] / host:.0%} of it ours), largest error {self.error:.2f}"
        )


def run(folder: Path) -> str:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as first, ProcessPoolExecutor(1, spawn) as second:
        starts = first.submit(_start, False, folder), second.submit(_start, True, folder)
        plain, fused = _Setting(first, starts[0].result()), _Setting(second, starts[1].result())
        for setting in _ROUNDS * (plain, fused):
            setting.take_turn()
        threads = first.submit(_threads).result()
    return f"Without: {plain.summary()}. With: {fused.summary()}. Host threads: {threads}"


@functools.cache
def _llm() -> LLM:
    return LLM(MODEL, **_OPTIONS)


def _threads() -> int:
    return torch.get_num_threads()


def _start(is_fused: bool, folder: Path) -> float:
    """Returns the largest error in log-probability."""
    os.environ["ANYNPU_SUPER_KERNEL"] = str(int(is_fused))
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    trial = checks.Trial(_llm(), model.requires_grad_(False), folder, _TOLERANCE)
    replay = torch.npu.NPUGraph.replay
    with mock.patch.object(torch.npu.NPUGraph, "replay", autospec=True) as replays:
        replays.side_effect = replay
        (result,) = trial.generate([_PROMPT], max_tokens=_TOKENS)
    trial.compare_greedy(result)
    print(f"Super kernel {is_fused}: {trial.summary()}", flush=True)
    replays.call_args.args[0].debug_dump(dump := folder / f"{os.getpid()}.json")
    assert ("Members" in dump.read_text()) == is_fused, "the setting was not honoured"
    return max(trial.errors)


def _measure() -> tuple[float, Counter[str]]:
    """Sampling costs time, so it gets an answer of its own."""
    _prefill()
    seconds = _decode()
    _prefill()
    with host_time.sampling() as periods:
        _decode()
    return statistics.median(seconds), periods


def _prefill() -> None:
    engine = _llm().llm_engine
    chosen = SamplingParams(temperature=0, max_tokens=_TOKENS, ignore_eos=True)
    engine.add_request("timed", _PROMPT, chosen)
    while not engine.step():
        pass


def _decode() -> list[float]:
    """The time from each token to the next."""
    engine, seconds, last = _llm().llm_engine, [], time.perf_counter()
    while engine.has_unfinished_requests():
        if engine.step():
            seconds.append((now := time.perf_counter()) - last)
            last = now
    return seconds
