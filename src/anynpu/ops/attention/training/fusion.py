"""`npu_fusion_attention`: attention for training."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from anynpu.native import core
from anynpu.ops.attention import layouts
from anynpu.ops.attention.training.operators import attention, sequence_major
from anynpu.ops.attention.training.problem import ALIGNMENT, BOTTOM_RIGHT, FULL, TOP_LEFT, Problem
from anynpu.ops.checks import TEMPLATE_SHAPES, Checks
from anynpu.ops.registry import public_operator

_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")
_UNBOUNDED = 2**31 - 1
_STATISTIC_COPIES = 8

_check = Checks("npu_fusion_attention")


@public_operator
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNBOUNDED,
    next_tockens: int = _UNBOUNDED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """Computes `dropout(softmax(mask(scale * query @ key.T))) @ value`, differentiably.

    `input_layout` is BSH, SBH, BSND, BNSD or TND. Neighbouring query heads may share a key head.
    TND packs sequences end to end: `actual_seq_qlen` and `actual_seq_kvlen` say where each ends.

    With no `atten_mask`, every query sees every key. With one, `sparse_mode` decides:

        0  True hides a key, as does lying outside i - pre_tockens <= j <= i + next_tockens
        1  True hides a key
        2  causal from the top left; the mask is the 2048 x 2048 template, and is never read
        3  causal from the bottom right; likewise

    Other modes, and any use of `pse`, `padding_mask`, `inner_precise`, `prefix`, `sync`, `sink`,
    `gen_mask_parallel`, `dropout_mask`, `seed` or `offset`, raise NotImplementedError.

    Returns:
        out: laid out as the query. It is 0 for a query that sees no key.
        softmax_max, softmax_sum: float32 (B, N, Sq, 8), each value repeated 8 times. For TND they
            are (T, N, 8), but hold an (N, Lq, 8) block for each sequence unless `softmax_layout` is
            "TND". Fused kernels keep only the log-sum-exp, so softmax_max is that rather than the
            largest score, and softmax_sum, which is sum(exp(score - softmax_max)), is 1. Merging
            and normalising with the pair work as usual. With no key to see, it is (-inf, 0).
        softmax_out: empty.
        seed, offset: the state of the device's generator that dropout drew from. They are 0
            without dropout, and in compiled code, where they would be constants.
        numels: the number of scores.
    """
    _check.left_at_default(
        pse=pse is None,
        padding_mask=padding_mask is None,
        inner_precise=inner_precise == 0,
        prefix=prefix is None,
        gen_mask_parallel=gen_mask_parallel,
        sync=not sync,
        sink=sink is None,
        dropout_mask=dropout_mask is None,
        seed=seed == 0,
        offset=offset == 0,
    )
    _check.on_one_npu(query=query, key=key, value=value, atten_mask=atten_mask)
    _check.same_float_dtype(query=query, key=key, value=value)
    if not 0 < keep_prob <= 1:
        _check.fail(f"keep_prob must be above 0 and at most 1, but is {keep_prob}")
    if not 0 <= sparse_mode <= 8:
        _check.fail(f"sparse_mode must be from 0 to 8, but is {sparse_mode}")
    packed = input_layout == "TND"
    if softmax_layout and not (packed and softmax_layout == "TND"):
        _check.fail(
            f'softmax_layout must be "", or "TND" if input_layout is, but is "{softmax_layout}"'
        )

    query, key, value = _as_bsnd(query, key, value, head_num, input_layout)
    problem = Problem(query, key, value, None, None, None, FULL, scale, 1 - keep_prob)
    if packed:
        problem = _with_lengths(problem, actual_seq_qlen, actual_seq_kvlen)
    elif actual_seq_qlen or actual_seq_kvlen:
        _check.unimplemented(f"actual_seq_qlen or actual_seq_kvlen with the layout {input_layout}")
    if atten_mask is not None:
        problem = _with_mask(problem, atten_mask, sparse_mode, pre_tockens, next_tockens)

    if problem.dropout_p and not (query.is_meta or is_fake(query)):
        seed, offset = _generator_state(query.device)
    out, lse = _attend(problem)
    if packed and softmax_layout:
        lse = lse[0].T
    elif problem.query_lengths is not None:
        lse = sequence_major(lse[0], problem.query_lengths).view(query.shape[1:3])
    scores = sum(queries * keys for queries, keys in problem.lengths())
    return (
        layouts.from_bsnd(out, input_layout).contiguous(),
        *_max_and_sum(lse),
        query.new_empty(0),
        seed,
        offset,
        query.size(0) * head_num * scores,
    )


def _as_bsnd(query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str) -> list[Tensor]:
    def require(condition: bool, rule: str) -> None:
        if not condition:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
            _check.fail(
                f"{rule}, but query, key and value are {shapes} in the layout {layout}, "
                f"and head_num is {heads}"
            )

    if layout not in _LAYOUTS:
        _check.fail(f"input_layout must be one of {', '.join(_LAYOUTS)}, but is {layout!r}")
    rank = len(layout)
    require(query.dim() == key.dim() == value.dim() == rank, f"the inputs must have {rank} axes")
    require(heads > 0, "head_num must be positive")
    require(all(t.size(-1) > 0 for t in (query, key, value)), "a head must not be empty")
    key_heads = 0
    if layout.endswith("H"):
        require(query.size(2) % heads == 0, "head_num must divide the query's H")
        head_size = query.size(2) // heads
        require(key.size(2) % head_size == 0, "the key's H must be whole heads")
        key_heads = key.size(2) // head_size
        require(value.size(2) % key_heads == 0, "the value's H must be whole heads")

    q = layouts.to_bsnd(query, layout, heads)
    k, v = (layouts.to_bsnd(tensor, layout, key_heads) for tensor in (key, value))
    require(q.size(2) == heads, "the query must have head_num heads")
    require(q.size(0) == k.size(0), "query and key must have the same batch size")
    require(k.shape[:3] == v.shape[:3], "key and value may differ only in the size of a head")
    require(k.size(2) > 0 and heads % k.size(2) == 0, "the key's heads must divide head_num")
    require(q.size(3) == k.size(3), "query and key must have heads of one size")
    require(v.size(3) <= q.size(3), "the value's heads must be no larger than the query's")
    return [q, k, v]


def _with_lengths(
    problem: Problem, query_ends: Sequence[int] | None, key_ends: Sequence[int] | None
) -> Problem:
    if not query_ends or not key_ends or len(query_ends) != len(key_ends):
        _check.fail(
            "the layout TND needs actual_seq_qlen and actual_seq_kvlen, of one length, "
            f"but they are {query_ends} and {key_ends}"
        )
    query_lengths = _lengths("actual_seq_qlen", query_ends)
    key_lengths = _lengths("actual_seq_kvlen", key_ends)
    queries, keys = problem.query.size(1), problem.key.size(1)
    used_keys = sum(key_lengths)
    if sum(query_lengths) != queries:
        _check.fail(f"actual_seq_qlen must end at the query's {queries} tokens: {query_ends}")
    if used_keys > keys:
        _check.fail(f"actual_seq_kvlen must end within the key's {keys} tokens: {key_ends}")
    if used_keys < keys:
        problem = problem._replace(
            key=problem.key[:, :used_keys], value=problem.value[:, :used_keys]
        )
    while len(query_lengths) > 1 and query_lengths[-1] == 0 and key_lengths[-1] == 0:
        del query_lengths[-1], key_lengths[-1]
    return problem._replace(query_lengths=query_lengths, key_lengths=key_lengths)


def _lengths(name: str, ends: Sequence[int]) -> list[int]:
    """From running totals. Trailing zeros mark unused sequences."""
    used = len(ends)
    while used and ends[used - 1] == 0:
        used -= 1
    lengths = [end - start for start, end in itertools.pairwise([0, *ends[:used]])]
    if any(length < 0 for length in lengths):
        _check.fail(f"{name} holds running totals, which must not decrease: {ends}")
    return lengths + [0] * (len(ends) - used)


def _with_mask(problem: Problem, mask: Tensor, mode: int, before: int, after: int) -> Problem:
    if mask.dtype not in (torch.bool, torch.uint8):
        _check.fail(f"atten_mask must be bool or uint8, but is {mask.dtype}")
    if mode > 3:
        _check.unimplemented(f"sparse_mode={mode}")
    shape = tuple(mask.shape)
    if mode >= 2:
        if shape not in TEMPLATE_SHAPES:
            _check.fail(f"sparse_mode={mode} needs a (2048, 2048) atten_mask, but it is {shape}")
        return problem._replace(causality=TOP_LEFT if mode == 2 else BOTTOM_RIGHT)

    batch, _, heads, _ = problem.query.shape
    queries, keys = (max(side) for side in zip(*problem.lengths(), strict=True))
    leading: list[tuple[int, ...]] = [()]
    if problem.query_lengths is None:
        leading += [(1, 1), (batch, 1), (batch, heads)]
    allowed = [(*sizes, queries, keys) for sizes in leading]
    if shape not in allowed:
        _check.fail(f"atten_mask must have one of the shapes {allowed}, but has {shape}")
    hidden = mask.bool() if mask.dim() == 4 else mask.bool()[None, None]
    if mode == 0 and (before < queries - 1 or after < keys - 1):
        rows, columns = (torch.arange(size, device=mask.device) for size in (queries, keys))
        ahead = columns - rows[:, None]
        hidden = hidden | (ahead > after) | (-ahead > before)
    return problem._replace(hidden=hidden)


def _attend(problem: Problem) -> tuple[Tensor, Tensor]:
    """Pads every head with zeros to one aligned size, which changes no score."""
    size, value_size = problem.query.size(3), problem.value.size(3)
    padded = size + -size % ALIGNMENT
    query, key, value = (
        t if t.size(3) == padded else torch.nn.functional.pad(t, (0, padded - t.size(3)))
        for t in (problem.query, problem.key, problem.value)
    )
    out, lse, _ = attention(*problem._replace(query=query, key=key, value=value))
    return out if value_size == padded else out[..., :value_size], lse


def _max_and_sum(lse: Tensor) -> tuple[Tensor, Tensor]:
    repeated = lse.unsqueeze(-1).expand(*lse.shape, _STATISTIC_COPIES).contiguous()
    return repeated.nan_to_num(torch.nan, -torch.inf, -torch.inf), (repeated != torch.inf).float()


def _generator_state(device: torch.device) -> tuple[int, int]:
    generator = core.default_generator(device.index)
    seed = generator.initial_seed()
    # An operator's integers are signed. `manual_seed` takes a negative one for the same bits.
    return seed - 2**64 if seed >= 2**63 else seed, generator.get_offset()
