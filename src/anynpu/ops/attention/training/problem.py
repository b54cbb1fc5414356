"""What every attention kernel is asked, and what it answers."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Kernels need head sizes and strides that are multiples of this many elements.
ALIGNMENT = 8

# Query i sees every key, or keys j <= i, or keys j <= i + (keys - queries).
FULL, TOP_LEFT, BOTTOM_RIGHT = "full", "top_left", "bottom_right"

Gradients = tuple[Tensor, Tensor, Tensor]


class Problem(NamedTuple):
    query: Tensor  # (B, Sq, N, D)
    key: Tensor  # (B, Skv, Nkv, D)
    value: Tensor  # (B, Skv, Nkv, D)
    # Boolean, (B or 1, N or 1, Sq, Skv), only with FULL. Each sequence uses its top-left corner.
    hidden: Tensor | None
    # If there are lengths, B is 1 and the sequences lie end to end.
    query_lengths: Sequence[int] | None
    key_lengths: Sequence[int] | None
    causality: str
    scale: float
    dropout_p: float

    def lengths(self) -> list[tuple[int, int]]:
        """How many queries and keys each sequence has."""
        if self.query_lengths is None or self.key_lengths is None:
            return [(self.query.size(1), self.key.size(1))]
        return list(zip(self.query_lengths, self.key_lengths, strict=True))


class Result(NamedTuple):
    """A query that sees no key has an output of 0 and a log-sum-exp of +inf."""

    out: Tensor  # (B, Sq, N, D)
    lse: Tensor  # (B, N, Sq), float32
    seed: Tensor  # (2,), int64: lets the backward pass repeat the dropout


class DenseKernel(Protocol):
    """Solves a problem that is not empty, has no lengths, and is FULL or TOP_LEFT."""

    def forward(self, problem: Problem, seed: Tensor) -> tuple[Tensor, Tensor]: ...

    def backward(self, problem: Problem, result: Result, grad: Tensor) -> Gradients: ...


def offsets(lengths: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]


def swap_heads_and_tokens(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def additive_mask(problem: Problem) -> Tensor | None:
    if problem.hidden is None:
        return None
    *leading, keys = problem.hidden.shape
    # PyTorch's memory-efficient kernel wants the rows of a mask aligned to 16 elements.
    rows = problem.query.new_zeros(*leading, keys + -keys % 16)
    return rows[..., :keys].masked_fill_(problem.hidden, -torch.inf)


def ungrouped_inputs(problem: Problem) -> list[Tensor]:
    """Query, key and value, with a copy of the key and value for each query head."""
    group = problem.query.size(2) // problem.key.size(2)
    shared = (problem.key, problem.value)
    return [problem.query, *(t.repeat_interleave(group, 2) if group > 1 else t for t in shared)]


def regroup(problem: Problem, gradients: Sequence[Tensor]) -> Gradients:
    """The backward pass of `ungrouped_inputs`."""
    query, key, value = gradients
    heads = problem.key.size(2)
    if heads < key.size(2):
        key, value = (t.unflatten(2, (heads, -1)).sum(3) for t in (key, value))
    return query, key, value
