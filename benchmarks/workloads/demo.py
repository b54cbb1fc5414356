"""What `make demo` measures, on its model with random weights."""

import importlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import torch

from benchmarks.harness import Context, Meter, Row, Side, Target

_EXAMPLES = str(Path(__file__).parents[2] / "examples")
_PROMPT_LENGTHS = (36, 42, 53, 68)
_TINY = {"vocab_size": 256, "num_hidden_layers": 2, "intermediate_size": 64}


def _demo() -> ModuleType:
    """Imported late, because transformers takes seconds."""
    if _EXAMPLES not in sys.path:
        sys.path.append(_EXAMPLES)
    return importlib.import_module("demo")


def untrained_model(**changes: int) -> torch.nn.Module:
    return _demo().make_untrained(**changes)


def _whole_runs(generate: Callable[[], list[list[int]]]) -> Meter:
    def seconds() -> float:
        start = time.perf_counter()
        generate()  # it ends by reading the tokens back
        return time.perf_counter() - start

    return Meter(seconds, [token for answer in generate() for token in answer])


def rows(context: Context) -> Iterator[Row]:
    tokens = context.pick(cpu=32, cuda=64, quick=3)

    def prepare(device: torch.device) -> Meter:
        demo = _demo()
        model = untrained_model(**(_TINY if context.quick else {}))
        prompts = [torch.randint(256, (length,)).tolist() for length in _PROMPT_LENGTHS]
        if device.type == "npu":
            return _whole_runs(demo.from_one_graph(model, prompts, tokens))
        return _whole_runs(demo.with_transformers(model, prompts, tokens, device))

    yield Row(
        "demo/generate",
        f"SmolLM2-135M in float32: {len(_PROMPT_LENGTHS)} prompts, and {tokens} tokens for each",
        Target("speedup", at_least=4 if context.engine == "cuda" else None),
        [Side("one graph", prepare), Side("transformers", prepare, plain=True)],
        work=(len(_PROMPT_LENGTHS) * tokens, "tok"),
        rounds=5,
        tolerance=0,
    )
