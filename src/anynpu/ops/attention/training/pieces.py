"""Solves any problem with a dense kernel, by cutting it into rectangles of scores.

Each packed sequence is a rectangle. One that is causal from the bottom right is two: the keys that
every query sees, and a causal square. Their outputs are merged by their log-sum-exps, and given
the merged result, a kernel's backward pass yields exactly its rectangle's share of the gradients.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from anynpu.ops.attention.training.problem import (
    BOTTOM_RIGHT,
    FULL,
    TOP_LEFT,
    DenseKernel,
    Gradients,
    Problem,
    Result,
    offsets,
)


class _Piece(NamedTuple):
    rows: slice
    keys: slice
    causality: str
    shares_rows_with_previous: bool = False

    def cut(self, whole: Problem) -> Problem:
        query, key = whole.query[:, self.rows], whole.key[:, self.keys]
        hidden = whole.hidden
        return whole._replace(
            query=query,
            key=key,
            value=whole.value[:, self.keys],
            hidden=None if hidden is None else hidden[..., : query.size(1), : key.size(1)],
            query_lengths=None,
            key_lengths=None,
            causality=self.causality,
        )

    def is_all_of(self, whole: Problem) -> bool:
        return (self.rows, self.keys) == (
            slice(0, whole.query.size(1)),
            slice(0, whole.key.size(1)),
        )


class InPieces:
    def __init__(self, kernel: DenseKernel) -> None:
        self._kernel = kernel

    def forward(self, problem: Problem) -> Result:
        query = problem.query
        seed = query.new_zeros(2, dtype=torch.int64)
        if problem.dropout_p:
            seed.random_()
        pieces = list(_pieces(problem))
        if pieces and pieces[0].is_all_of(problem):
            return Result(*self._solve(pieces[0].cut(problem), seed), seed)

        batch, queries, heads, _ = query.shape
        out = query.new_zeros(query.shape)
        lse = query.new_full((batch, heads, queries), torch.inf, dtype=torch.float32)
        for number, piece in enumerate(pieces):
            part = self._solve(piece.cut(problem), seed + number)
            if piece.shares_rows_with_previous:
                part = _merge(*part, out[:, piece.rows], lse[..., piece.rows])
            out[:, piece.rows], lse[..., piece.rows] = part
        return Result(out, lse, seed)

    def backward(self, problem: Problem, result: Result, grad: Tensor) -> Gradients:
        pieces = list(_pieces(problem))
        if pieces and pieces[0].is_all_of(problem):
            return self._kernel.backward(pieces[0].cut(problem), result, grad)

        query, key, value = (
            t.new_zeros(t.shape) for t in (problem.query, problem.key, problem.value)
        )
        for number, piece in enumerate(pieces):
            rows = piece.rows
            part = Result(result.out[:, rows], result.lse[..., rows], result.seed + number)
            share, key[:, piece.keys], value[:, piece.keys] = self._kernel.backward(
                piece.cut(problem), part, grad[:, rows]
            )
            query[:, rows] += share
        return query, key, value

    def _solve(self, problem: Problem, seed: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = self._kernel.forward(problem, seed)
        if problem.hidden is not None:  # PyTorch's kernels give 0 where everything is hidden
            lse.masked_fill_(problem.hidden.all(3), torch.inf)
        return out, lse


def _pieces(problem: Problem) -> Iterator[_Piece]:
    if problem.query.numel() == 0:
        return
    spans = (itertools.pairwise(offsets(side)) for side in zip(*problem.lengths(), strict=True))
    for (top, bottom), (left, right) in zip(*spans, strict=True):
        rows, keys = slice(top, bottom), slice(left, right)
        queries = bottom - top
        surplus_keys = right - left - queries
        if queries == 0 or left == right:
            continue
        if problem.causality != BOTTOM_RIGHT:
            yield _Piece(rows, keys, problem.causality)
        elif queries == 1:
            yield _Piece(rows, keys, FULL)
        elif surplus_keys <= 0:
            yield _Piece(slice(top - surplus_keys, bottom), keys, TOP_LEFT)
        else:
            corner = left + surplus_keys
            yield _Piece(rows, slice(left, corner), FULL)
            yield _Piece(rows, slice(corner, right), TOP_LEFT, shares_rows_with_previous=True)


def _merge(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    other_share = torch.sigmoid(other_lse - lse).mT.unsqueeze(3)
    return out.float().lerp(other_out.float(), other_share), torch.logaddexp(lse, other_lse)
