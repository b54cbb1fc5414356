"""One call of attention, checked and normalised. The reference and every kernel read only this.

B counts sequences, N query heads and G key heads. D is the size of a query's head, and Dv that of
a value's. Tensors are views of the caller's, with any strides. Wherever an axis is marked "or 1",
a size of 1 is shared by all.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anynpu.ops.core.checks import FLOATS

# Further than any two positions are apart, and small enough to add to one in 32 bits.
UNBOUNDED = 2**30
# The faults that only the device can see.
BAD_BLOCK = "attention: block_table must hold one of the pool's {limit} blocks, but holds {value}"
BAD_LENGTH = "attention: a sequence must have from 0 to {limit} keys, but one has {value}"


class Band(NamedTuple):
    """Query i sees key j if i + lowest <= j <= max(i + highest, prefix - 1)."""

    lowest: int
    highest: int
    prefix: int = 0


class Attention(NamedTuple):
    """Query i of a sequence attends to those of its keys j that the band and the masks leave.

    A row with no such key gets 0, and a log-sum-exp of +inf. So do a padded sequence's spare rows.
    """

    out: Tensor  # (B or 1, rows, N, Dv)
    lse: Tensor | None  # (B or 1, rows, N), float32
    query: Tensor  # (B or 1, rows, N, D)
    # (blocks or B or 1, rows, G, D / c, c): a head is cut into runs of c elements, usually one run.
    # Each int32 holds eight 4-bit integers.
    key: Tensor
    value: Tensor
    scale: float

    # Sequences lie end to end in `query`, `out` and `lse`, and in keys that are not paged.
    # Otherwise each has an entry of the first axis.
    packed: bool
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...] | Tensor  # int32 (B,) if they are known only on the device
    key_limit: int  # the longest sequence of keys for which every tensor here has room
    block_table: Tensor | None = None  # int32 (B, width): key j is in block [b, j // rows]

    # They add a second product to the scores, and are laid out like `query` and `key`.
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None

    # The band: i + shift - before <= j <= i + shift + after. The shift is 0, or with `from_end`
    # the number of keys less the number of queries.
    before: int = UNBOUNDED
    after: int = UNBOUNDED
    from_end: bool = False
    bands: tuple[Band, ...] | None = None  # one for each sequence, with those three left alone
    # These two are (B or 1, N or 1, queries or 1, keys). They are indexed by position in the
    # sequence, or in storage if there is left padding.
    hidden: Tensor | None = None  # bytes: one that is not 0 hides a pair
    bias: Tensor | None = None  # is multiplied by `bias_scale`, and added to the scaled scores
    bias_scale: float = 1.0
    tree: Tensor | None = None  # hides among the last keys: (B, queries, queries), flat if packed
    sinks: Tensor | None = None  # (N,): one more score, whose value is 0

    # Integer keys stand for (key + offset) * scale, and so do values. These four are (B or 1,
    # keys or 1, G or 1, D or 1), with keys counted as for `hidden`. With `scales_by_slot` their
    # first two axes are instead those of the pool.
    key_scale: Tensor | None = None
    key_offset: Tensor | None = None
    value_scale: Tensor | None = None
    value_offset: Tensor | None = None
    scales_by_slot: bool = False
    # For an int8 query. The first two multiply both products of the scores. Softmax's weights are
    # multiplied by the third and rounded to int8.
    query_scale: Tensor | None = None  # (B or 1, rows, N), float32
    score_scale: Tensor | None = None  # (1,)
    weight_scale: Tensor | None = None  # (1,)
    # The result is rounded from out * scale + offset. They are (N or 1, Dv or 1).
    out_scale: Tensor | None = None
    out_offset: Tensor | None = None

    # Keys that precede each sequence's own, laid out like `key` with a batch of 1.
    key_prefix: Tensor | None = None
    value_prefix: Tensor | None = None
    # int64 (1,). The sequences end this far before their storage does, or at its end if negative.
    # If a sequence's keys would then start before its storage, it has none.
    query_padding: Tensor | None = None
    key_padding: Tensor | None = None

    # Training's two parts of `lse`, laid out like it: the largest score, and the sum of
    # exp(score - that). A row that sees nothing, not even a sink, gets -inf and 0.
    maxima: Tensor | None = None
    totals: Tensor | None = None
    # Dropout has one of these: a bit for each score, or two int64 from which to hash those.
    dropout_mask: Tensor | None = None
    dropout_key: Tensor | None = None
    keep_prob: float = 1.0

    # What has been worked out for calls of the same `core.signature_of`. It never holds a tensor.
    memo: dict[Any, Any] | None = None

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Query, key and value as BSND. Their heads must be one run."""
        return self.query, self.key.squeeze(3), self.value.squeeze(3)

    @property
    def value_is_key(self) -> bool:
        """As in a latent cache, which a kernel then reads once."""
        key, value = (
            (each.data_ptr(), each.shape, each.stride()) for each in (self.key, self.value)
        )
        return key == value

    @property
    def has_dropout(self) -> bool:
        return self.dropout_mask is not None or self.dropout_key is not None

    def band(self, sequence: int, keys: int) -> Band:
        if self.bands:
            return self.bands[sequence]
        shift = keys - self.query_lengths[sequence] if self.from_end else 0
        return Band(shift - self.before, shift + self.after)

    @property
    def is_common(self) -> bool:
        """Whether it is of the forms that kernels take.

        Those have no offsets, tree, prefix or padded queries, and no rounding but to the type of
        `out`. Their keys and values are of the query's type, or int8 with scales that are the same
        for every token. They have a `key_padding` only in decoding, and no empty tensor.
        """
        rare = (
            *(self.key_offset, self.value_offset, self.tree, self.key_prefix),
            *(self.query_padding, self.weight_scale, self.out_scale),
        )
        scales = (self.key_scale, self.value_scale)
        return (
            all(each is None for each in rare)
            and all(each is None or each.shape[:2] == (1, 1) for each in scales)
            and self.out.dtype in FLOATS
            and self.key.dtype in (self.query.dtype, torch.int8)
            and (self.key_padding is None or self.query.size(1) == 1)
            and all(each.numel() for each in (self.out, self.query, self.key, self.value))
        )


def sees_every_key(before: int, after: int, from_end: bool) -> bool:
    """Of a sequence's only query, with this band."""
    return before == UNBOUNDED and after >= (0 if from_end else UNBOUNDED)


class Backward(NamedTuple):
    """What the backward pass needs besides the description, whose `out` is filled."""

    grad: Tensor  # of `out`
    lse: Tensor  # (B or 1, N, rows), float32 and dense, and +inf where nothing was seen
    grad_bias: Tensor | None  # float32 zeros to add to, if it is wanted

    def mean_grad_weights(self, out: Tensor) -> Tensor:
        """Laid out like `lse`: the mean gradient of a query's weights, by those weights."""
        return torch.linalg.vecdot(self.grad.float(), out.float()).mT.contiguous()


Gradients = Sequence[Tensor]  # of `Attention.inputs`


@functools.lru_cache(512)
def memo_of(*_signature: Any) -> dict[Any, Any]:
    return {}
