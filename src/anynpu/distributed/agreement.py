"""Finds ranks that disagree about a collective. Gloo would abort them, or give wrong numbers."""

from array import array
from collections.abc import Sequence

import torch
from torch.distributed import DistBackendError, ReduceOp

from anynpu.distributed.contract import Call

_TEXT_WORDS = 10  # of 8 bytes


class Disagreement(DistBackendError):
    """The group is still usable."""


def describe(call: Call, size: int) -> torch.Tensor:
    """As long on every rank: the call in words, then the bytes to and from each rank."""
    text = call.name
    if "reduce" in call.name:
        kind = call.options.reduceOp.op
        kind = ReduceOp.SUM if kind == ReduceOp.PREMUL_SUM else kind  # each has its own factor
        text += f" ({kind.name} of {call.outputs[0].dtype})"
    if call.name in ("broadcast", "gather", "reduce", "scatter"):
        text += f" with root {call.options.rootRank}"
    sent, expected = _traffic(call, size)
    record = bytearray(text.encode().ljust(8 * _TEXT_WORDS)) + array("q", [*sent, *expected])
    return torch.frombuffer(record, dtype=torch.int64)


def check(descriptions: torch.Tensor) -> None:
    """Takes a row from each rank. All of them come to the same verdict."""
    size, rows = len(descriptions), descriptions.tolist()

    def text(rank: int) -> str:
        return array("q", rows[rank][:_TEXT_WORDS]).tobytes().decode().rstrip()

    for source, row in enumerate(rows):
        if row[:_TEXT_WORDS] != rows[0][:_TEXT_WORDS]:
            raise Disagreement(f"hccl: rank 0 called {text(0)}, but rank {source} {text(source)}")
    for source, row in enumerate(rows):
        for target, other in enumerate(rows):
            sent, expected = row[_TEXT_WORDS + target], other[_TEXT_WORDS + size + source]
            if sent != expected:
                raise Disagreement(
                    f"hccl: in {text(0)}, rank {source} has {sent} bytes for rank {target}, "
                    f"which expects {expected}"
                )


def _traffic(call: Call, size: int) -> tuple[Sequence[int], Sequence[int]]:
    """A rooted collective counts as if every rank were the root, since all shares are equal."""
    outputs, inputs = ([tensor.nbytes for tensor in each] for each in (call.outputs, call.inputs))
    match call.name:
        case "all_to_all":
            return inputs, outputs
        case "all_to_all_single":
            received, sent = ([n * call.inputs[0].itemsize for n in each] for each in call.counts)
            return sent, received
        case "all_gather":
            return inputs * size, outputs
        case "reduce_scatter":
            return inputs, outputs * size
        case "all_gather_into_tensor" | "gather":
            return inputs * size, inputs * size
    return outputs * size, outputs * size
