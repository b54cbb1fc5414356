"""The small transformer's two rows, which the eager and the compiled group share."""

from collections.abc import Iterator

import torch

from benchmarks import llama
from benchmarks.harness import Context, Meter, Row, Target, against_plain, timed


def step_rows(
    context: Context, group: str, target: Target, transform: llama.Transform | None = None
) -> Iterator[Row]:
    shape = context.pick(cpu=llama.SMALL, cuda=llama.MEDIUM, quick=llama.TINY)
    batch = context.pick(cpu=1, cuda=4, quick=2)
    # Two compilations may order their sums differently, and bfloat16 keeps three digits.
    tolerance = 1e-4 if context.dtype == torch.float32 else 3e-2

    def decode(device: torch.device) -> Meter:
        return timed(llama.decode_step(shape, device, context.dtype, 1, transform), device)

    def train(device: torch.device) -> Meter:
        return timed(llama.training_step(shape, device, context.dtype, batch, transform), device)

    title = f"{group.capitalize()} decode step, {shape}"
    yield Row(f"{group}/decode", title, target, against_plain(decode), tolerance=tolerance)
    title = f"{group.capitalize()} training step, {shape}, {batch * shape.context} tokens"
    yield Row(f"{group}/train", title, target, against_plain(train), tolerance=tolerance)
