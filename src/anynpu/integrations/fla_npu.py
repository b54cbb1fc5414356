"""`fla_npu.ops.ascendc`: the part of it with which vllm-ascend runs gated delta networks.

vllm-ascend asks whether there are fused forms of these, and does without them.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from anynpu.device import faults
from anynpu.ops.cache.reference import write_rows
from anynpu.ops.core import INDICES, Checks

_npu = torch.ops.npu


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor | None = None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: str | None = "silu",
    pad_slot_id: int = -1,
    null_block_id: int = 0,
    *,
    head_num: int = 0,
) -> Tensor:
    """Convolves prompts. With `head_num`, the result has its heads before its tokens."""
    check = Checks("causal_conv1d_fn")
    out = convolve(
        check,
        x,
        weight,
        bias,
        conv_states,
        bounds=query_start_loc,
        lines=cache_indices,
        skipped=(pad_slot_id, null_block_id),
        resumes=False if has_initial_state is None else has_initial_state,
        activation=activation,
    )
    if not head_num:
        return out
    if head_num < 0 or x.size(-1) % head_num:
        check.fail(f"head_num must divide the {x.size(-1)} channels, but is {head_num}")
    return out.unflatten(-1, (head_num, -1)).transpose(-3, -2).contiguous()


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int = 0,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Convolves new tokens, into `out` or else `x`. `max_query_len` only tunes a card."""
    is_one_each = query_start_loc is None and x.dim() == 2
    result = convolve(
        Checks("causal_conv1d_update"),
        x.unsqueeze(1) if is_one_each else x,
        weight,
        bias,
        conv_state,
        bounds=query_start_loc,
        lines=conv_state_indices,
        skipped=(-1, null_block_id),
        accepted=num_accepted_tokens,
        activation=activation,
    )
    return (x if out is None else out).copy_(result.view(x.shape))


def convolve(
    check: Checks,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    *,
    bounds: Tensor | None,
    lines: Tensor | None,
    skipped: tuple[int, ...],
    resumes: Tensor | bool = True,
    accepted: Tensor | None = None,
    activation: str | None,
) -> Tensor:
    """`x` is (T, D) with `bounds`, or (B, S, D). `weight` is (W, D), and `states` (lines, C, D).

    A line begins with its sequence's last W - 1 tokens. Under speculation it begins with all but
    the first of those, and then has every draft: the next step's history is at `accepted - 1`.
    A sequence whose line is among `skipped` has no history, and leaves none.
    """
    check.on_one_npu(x=x, weight=weight, bias=bias, states=states, bounds=bounds, indices=lines)
    check.same_float_dtype(x=x, weight=weight, states=states)
    check.one_of("activation", activation, None, "silu", "swish")
    check.ranked("x", x, 3 if bounds is None else 2)
    check.ranked("the states", states, 3)
    check.typed("the indices", lines, *INDICES)
    check.shaped("bias", bias, x.shape[-1:])
    if bounds is None:
        lengths = torch.full(x.shape[:1], x.size(1), device=x.device)
    else:
        lengths = bounds.long().diff()
    check.shaped("the indices", lines, lengths.shape)
    (count, depth, _), history, runs = states.shape, weight.size(0) - 1, lengths > 0
    if lines is None:
        lines = torch.arange(lengths.size(0), device=x.device)
    else:
        for line in skipped:
            runs &= lines != line
    safe = lines.long().clamp(0, count - 1)
    message = check.message("index {value} is out of range for {limit} states")
    faults.check(runs & (safe != lines), lines, count, message)
    runs &= safe == lines

    # torch_npu's operator reads a history where this does, but leaves the new one at a line's end.
    windows = states[safe].float()
    out = _npu.npu_fused_causal_conv1d(
        x.float(),
        weight.float(),
        windows,
        query_start_loc=bounds,
        num_accepted_tokens=torch.ones_like(lengths) if accepted is None else accepted,
        num_computed_tokens=runs * torch.ones_like(lengths) * resumes,
    )
    kept = torch.full_like(lengths, history) if accepted is None else lengths + history - 1
    message = check.message("the drafts need states of {value} rows, but those have {limit}")
    faults.check(runs & (kept > depth), kept, depth, message)
    runs &= kept <= depth
    rows = torch.arange(depth, device=x.device) - depth + kept.unsqueeze(1)
    places = torch.stack([torch.where(runs, safe, -1).unsqueeze(1).expand_as(rows), rows], 2)
    write_rows(check.operator, states, places.flatten(0, 1), windows.flatten(0, 1).to(x.dtype))
    out = out if bias is None else out + bias
    return (silu(out) if activation else out).to(x.dtype)


def recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor,
    scale: float = 1.0,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None = None,
    g: Tensor | None = None,
    gk: Tensor | None = None,
) -> Tensor:
    """torch_npu's, but the first of the lengths counts tokens that belong to no sequence.

    The indices may also have a row for each sequence. It may then have accepted more tokens than
    it now has.
    """
    check = Checks("recurrent_gated_delta_rule")
    lengths, slots, accepted = actual_seq_lengths, ssm_state_indices, num_accepted_tokens
    check.ranked("actual_seq_lengths", lengths, 1)
    check.ranked("ssm_state_indices", slots, 1, 2)
    check.shaped("num_accepted_tokens", accepted, lengths[1:].shape)
    token = torch.arange(query.size(0), device=query.device)
    if slots.dim() == 2:
        check.shaped("ssm_state_indices", slots, (lengths.size(0) - 1, max(slots.size(1), 1)))
        if accepted is not None:
            _move_to_first_slot(check, state, slots, accepted, lengths[1:] > 0)
        slots, accepted = _for_each_token(check, token, slots, lengths), None
    check.shaped("ssm_state_indices", slots, token.shape)
    return _npu.npu_recurrent_gated_delta_rule(
        query,
        key,
        value,
        state,
        beta=beta,
        scale=scale,
        actual_seq_lengths=lengths,
        ssm_state_indices=slots.masked_fill(token < lengths[:1], -1),
        num_accepted_tokens=None if accepted is None else pad(accepted, (1, 0), value=1),
        g=g,
        gk=gk,
    )


def _move_to_first_slot(
    check: Checks, state: Tensor, table: Tensor, accepted: Tensor, runs: Tensor
) -> None:
    """Each sequence's accepted state goes where its first token's is about to."""
    column = (accepted.long() - 1).clamp(0, table.size(1) - 1)
    message = check.message("num_accepted_tokens must be from 1 to {limit}, but has {value}")
    faults.check(runs & (column != accepted - 1), accepted, table.size(1), message)
    source = table.gather(1, column.unsqueeze(1)).squeeze(1)
    safe = source.clamp(0, state.size(0) - 1)
    message = check.message("state {value} is out of range for {limit} states")
    faults.check(runs & (source > safe), source, state.size(0), message)
    target = torch.where(runs & (source == safe), table[:, 0], -1)
    write_rows(check.operator, state, target.unsqueeze(1), state[safe])


def _for_each_token(check: Checks, token: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    count, width = table.shape
    message = check.message("a sequence has {value} tokens, but only {limit} states")
    faults.check(lengths[1:] > width, lengths[1:], width, message)
    bounds = lengths.cumsum(0)
    sequence = (torch.searchsorted(bounds, token, right=True) - 1).clamp(0, count - 1)
    return table[sequence, (token - bounds[sequence]).clamp(0, width - 1)]


def _unimplemented(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"anynpu has no fla_npu.ops.ascendc.{name}, so vllm-ascend cannot run a model with "
            "Kimi's delta attention."
        )

    return refuse


chunk_kda_fwd = _unimplemented("chunk_kda_fwd")
recurrent_kda = _unimplemented("recurrent_kda")
