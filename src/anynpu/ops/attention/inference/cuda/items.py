"""The table of items that a launch works through, and the lengths. kernels.py explains items."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anynpu.engines.cuda import constants

# Every layer of a step asks for the same tables, so few need to be remembered.
_REMEMBERED = 64


class Sequences(NamedTuple):
    """What the tables depend on."""

    query_lengths: tuple[int, ...]
    padded_to: int | None
    packed_key_lengths: tuple[int, ...] | None
    group: int
    device: torch.device

    @property
    def own_tokens(self) -> tuple[int, ...]:
        """How many rows of the output each sequence writes."""
        if self.padded_to is None:
            return self.query_lengths
        return (self.padded_to,) * len(self.query_lengths)


@functools.lru_cache(_REMEMBERED)
def by_size(sequences: Sequences, few_rows: int) -> list[range]:
    """The ranges of rows that each get a launch: up to `few_rows`, and more. None is empty."""
    rows = {tokens * sequences.group for tokens in sequences.own_tokens}
    kinds = [[n for n in rows if 0 < n <= few_rows], [n for n in rows if n > few_rows]]
    return [range(min(kind), max(kind) + 1) for kind in kinds if kind]


@functools.lru_cache(_REMEMBERED)
def table_of(sequences: Sequences, sizes: range, tile_rows: int) -> Tensor:
    """For the sequences whose number of rows is in `sizes`, with the columns of kernels.py."""
    queries, own = np.array(sequences.query_lengths), np.array(sequences.own_tokens)
    rows = own * sequences.group
    tiles = np.where((sizes.start <= rows) & (rows < sizes.stop), -(-rows // tile_rows), 0)
    sequence = np.repeat(np.arange(len(own)), tiles)
    # A causal sequence's last tiles take longest, so they go first.
    first_row = (np.cumsum(tiles)[sequence] - 1 - np.arange(len(sequence))) * tile_rows
    query_starts = _starts(
        sequences.query_lengths if sequences.padded_to is None else None, len(own)
    )
    key_starts = _starts(sequences.packed_key_lengths, len(own))
    per_sequence = (each[sequence] for each in (queries, own, query_starts, key_starts))
    table = np.stack([sequence, first_row, *per_sequence], 1)
    return constants.upload(table.astype(np.int32), sequences.device)


@functools.lru_cache(_REMEMBERED)
def lengths_on(device: torch.device, lengths: tuple[int, ...]) -> Tensor:
    return constants.upload(np.array(lengths, np.int32), device)


def _starts(lengths: tuple[int, ...] | None, count: int) -> np.ndarray:
    return np.zeros(count, int) if lengths is None else np.cumsum((0, *lengths))
