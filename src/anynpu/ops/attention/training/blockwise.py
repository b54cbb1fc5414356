"""Attention in plain PyTorch, a block of one sequence's queries at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from anynpu.ops.attention.training import dropout
from anynpu.ops.attention.training.problem import Backward, Forward, Gradients, Problem, Span

# Fewer queries than this make poor matrix products, however many scores a block then holds.
_LEAST_QUERIES = 32


class _Block(NamedTuple):
    rows: slice
    keys: slice
    scores: Tensor  # (N, rows, keys), masked
    kept: Tensor | None  # dropout's factors


def forward(problem: Problem, results: Forward) -> None:
    sink = problem.call.sink
    results.out.zero_()
    results.maxima[:] = -torch.inf if sink is None else sink[:, None]
    results.totals.fill_(sink is not None)
    for index, span in enumerate(problem.spans):
        query, key, value = _inputs(problem, span)
        out = results.out[span.entry, span.rows].transpose(0, 1)
        maxima, totals = (each[span.entry, :, span.rows, None] for each in results[1:])
        for rows, keys, scores, kept in _blocks(problem, index, query, key):
            highest = torch.maximum(scores.amax(2, keepdim=True), maxima[:, rows])
            base = highest.where(highest != -torch.inf, 0)
            weights = scores.sub_(base).exp_()
            total = weights.sum(2, keepdim=True) + (maxima[:, rows] - base).exp_()
            sums = (weights if kept is None else weights.mul_(kept)) @ value[:, keys]
            out[:, rows] = sums / total.where(total != 0, 1)
            maxima[:, rows], totals[:, rows] = highest, total


def backward(problem: Problem, given: Backward) -> Gradients:
    gradients = [torch.zeros_like(each) for each in (problem.query, problem.key, problem.value)]
    all_means, shared = given.mean_grad_weights(), problem.key.size(2)
    for index, span in enumerate(problem.spans):
        query, key, value = _inputs(problem, span)
        grad = _heads_first(given.grad[span.entry, span.rows])
        lse, means = (each[span.entry, :, span.rows, None] for each in (given.lse, all_means))
        grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key, value))
        for rows, keys, scores, kept in _blocks(problem, index, query, key):
            weights = scores.sub_(lse[:, rows]).exp_()
            grad_weights = grad[:, rows] @ value[:, keys].mT
            grad_value[:, keys] += (weights if kept is None else weights * kept).mT @ grad[:, rows]
            if kept is not None:
                grad_weights *= kept
            grad_scores = grad_weights.sub_(means[:, rows]).mul_(weights).mul_(problem.call.scale)
            grad_query[:, rows] = grad_scores @ key[:, keys]
            grad_key[:, keys] += grad_scores.mT @ query[:, rows]
            if given.grad_pse is not None:
                share = _corner(given.grad_pse, index, rows, keys)
                share += grad_scores.sum_to_size(share.shape)
        gradients[0][span.entry, span.rows] = grad_query.transpose(0, 1)
        for whole, own in zip(gradients[1:], (grad_key, grad_value), strict=True):
            _keys_of(whole, span).copy_(own.unflatten(0, (shared, -1)).sum(1).transpose(0, 1))
    return gradients


def _inputs(problem: Problem, span: Span) -> list[Tensor]:
    """Query, key and value as (N, tokens, size), with a copy of those two for each query head."""
    group = problem.query.size(2) // problem.key.size(2)
    shared = [_heads_first(_keys_of(each, span)) for each in (problem.key, problem.value)]
    query = _heads_first(problem.query[span.entry, span.rows])
    return [query, *(each.repeat_interleave(group, 0) if group > 1 else each for each in shared)]


def _keys_of(tensor: Tensor, span: Span) -> Tensor:
    return tensor[span.entry].narrow(0, span.first_key, span.keys)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).float().contiguous()


def _corner(table: Tensor, sequence: int, rows: slice, keys: slice) -> Tensor:
    """A block's part of `pse` or `hidden`."""
    table = table[sequence if len(table) > 1 else 0]
    return table[:, rows if table.size(1) > 1 else slice(None), keys]


def _blocks(problem: Problem, index: int, query: Tensor, key: Tensor) -> Iterator[_Block]:
    call, span, device = problem.call, problem.spans[index], query.device
    # A CPU's blocks should stay in its cache, and a GPU's should outlast their launches.
    most_scores = 2**25 if query.is_cuda else 2**18
    step = max(_LEAST_QUERIES, most_scores // max(call.heads * span.keys, 1))
    for first in range(0, span.queries, step):
        rows = slice(first, min(first + step, span.queries))
        if not (seen := span.keys_seen(rows.start, rows.stop)):
            continue
        keys = slice(seen.start, seen.stop)
        i = torch.arange(rows.start, rows.stop, device=device).unsqueeze(1)
        j = torch.arange(keys.start, keys.stop, device=device)
        scores = query[:, rows] @ key[:, keys].mT
        if call.pse is not None:
            scores += _corner(call.pse, index, rows, keys)
        scores *= call.scale
        if not span.is_full:
            outside = (j < i + span.lowest) | (j > i + span.highest)
            scores.masked_fill_(outside & (j >= span.prefix), -torch.inf)
        if call.hidden is not None:
            scores.masked_fill_(_corner(call.hidden, index, rows, keys).bool(), -torch.inf)
        yield _Block(rows, keys, scores, _kept(problem, span, i, j))


def _kept(problem: Problem, span: Span, i: Tensor, j: Tensor) -> Tensor | None:
    call = problem.call
    head = torch.arange(call.heads, device=i.device).view(-1, 1, 1)
    if call.dropout_mask is not None:
        place = span.first_score + (head * span.queries + i) * span.keys + j
        return (call.dropout_mask[place >> 3] >> (place & 7) & 1).float().div_(call.keep_prob)
    if call.dropout_key is not None:
        rows = (span.entry * call.heads + head) * problem.query.size(1) + span.first_query + i
        is_kept = dropout.is_kept(call.dropout_key, rows, j, call.keep_prob)
        return is_kept.float().div_(call.keep_prob)
    return None
