"""What vllm-ascend calls for linear and sparse attention, against plain PyTorch on the CPU."""

import pytest
import torch
from torch.nn.functional import conv1d, silu
from torch.testing import assert_close

from anynpu.device import faults
from anynpu.integrations import fla_npu, vllm_ascend  # noqa: F401
from tests.ops.linear_attention import oracles

own = torch.ops._C_ascend
CHANNELS = 8


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device="npu")


class Filter:
    """Both versions' spellings of one convolution. Its states are a view of padded pages."""

    def __init__(self, version, depth=3):
        self.weight, self.bias = torch.randn(4, CHANNELS), torch.randn(CHANNELS)
        self.states = torch.randn(5, depth + 2, CHANNELS).npu()[:, :depth]
        self.version, self.padding = version, 0 if version == "0.35" else -1

    def of_whole(self, *parts):
        x = torch.cat([torch.zeros(3, CHANNELS), *parts]).T
        return silu(conv1d(x, self.weight.T[:, None], self.bias, groups=CHANNELS).T)

    def __call__(self, parts, lines, resumes=None, accepted=None):
        x, weight, bias = torch.cat(parts).npu(), self.weight.npu(), self.bias.npu()
        lengths, out = [len(each) for each in parts], torch.empty_like(x)
        bounds, lines = ints(0, *lengths).cumsum(0).int(), ints(*lines)
        resumes, accepted = resumes and ints(*resumes).bool(), accepted and ints(*accepted)
        if self.version == "0.27":
            table, mode = torch.stack([lines, lines + 1], 1), int(resumes is None)
            own.npu_causal_conv1d_custom(
                out, x, weight, self.states, bias, bounds, table, resumes, accepted, 1, -1, mode
            )
        elif resumes is None:
            fla_npu.causal_conv1d_update(
                x, self.states, weight, bias, "silu", lines, accepted, bounds, out=out
            )
        else:
            inputs = x, weight, bias, self.states, bounds, lines, resumes
            out = fla_npu.causal_conv1d_fn(*inputs, head_num=2).transpose(0, 1).flatten(1)
        return out.cpu().split(lengths)


@pytest.mark.parametrize("version", ["0.35", "0.27"])
def test_a_sequence_convolved_in_steps_is_as_it_is_whole(version):
    convolve = Filter(version)
    a, b, padding = torch.randn(8, CHANNELS), torch.randn(6, CHANNELS), torch.randn(1, CHANNELS)
    before = convolve.states.cpu()
    (a0,) = convolve([a[:2]], [3], resumes=[0])
    b0, a1 = convolve([b[:5], a[2:7]], [1, 3], resumes=[0, 1])
    a2, b1, _ = convolve([a[7:], b[5:], padding], [3, 1, convolve.padding])
    assert_close(torch.cat([a0, a1, a2]), convolve.of_whole(a))
    assert_close(torch.cat([b0, b1]), convolve.of_whole(b))
    before[3], before[1] = a[-3:], b[-3:]
    assert torch.equal(convolve.states.cpu(), before)


@pytest.mark.parametrize("version", ["0.35", "0.27"])
def test_rejected_drafts_leave_the_convolution(version):
    convolve = Filter(version, depth=5)
    kept, accepted = [torch.randn(4, CHANNELS)], 1
    convolve(kept, [2], resumes=[0])
    for count, next_accepted in (3, 2), (3, 3), (1, 1), (2, 1), (3, 1):
        drafts = torch.randn(count, CHANNELS)
        (out,) = convolve([drafts], [2], accepted=[accepted])
        assert_close(out, convolve.of_whole(*kept, drafts)[-count:])
        kept.append(drafts[: (accepted := next_accepted)])


@pytest.mark.parametrize(
    ("count", "line", "message"), [(1, 5, "index 5 is out of range"), (2, 1, "states of 4 rows")]
)
def test_a_state_that_is_absent_or_too_small_is_refused(count, line, message):
    convolve = Filter("0.35")
    before = convolve.states.cpu()
    with pytest.raises(RuntimeError, match=message):
        convolve([torch.randn(count, CHANNELS)], [line], accepted=[1])
    assert torch.equal(convolve.states.cpu(), before)


def test_a_refused_sequence_is_left_out_where_faults_do_not_stop_the_call(monkeypatch):
    found, convolve = [], Filter("0.35")
    monkeypatch.setattr(faults, "check", lambda bad, *rest: bad.any() and found.append(rest[-1]))
    before, token = convolve.states.cpu(), torch.randn(1, CHANNELS)
    convolve([torch.randn(2, CHANNELS), token], [1, 2], accepted=[1, 1])
    before[2] = torch.cat([before[2, 1:], token])
    assert torch.equal(convolve.states.cpu(), before)
    assert len(found) == 1 and "the drafts need states" in found[0]


@pytest.mark.parametrize(
    ("rule", "slots", "accepted", "sources"),
    [
        (own.npu_recurrent_gated_delta_rule, (0, 1, 2, 3, 4, 0), (2, 1), (2, 4)),
        (fla_npu.recurrent_gated_delta_rule, (0, 1, 2, 3, 4), None, (1, 4)),
        (fla_npu.recurrent_gated_delta_rule, ((1, 2, 3), (4, 5, 6)), (2, 3), (2, 6)),
    ],
)
def test_the_delta_rule(rule, slots, accepted, sources):
    inputs = *torch.randn(2, 5, 1, 8) / 3, torch.randn(5, 2, 4)
    gates, states = {"beta": torch.rand(5, 2), "g": -torch.rand(5, 2)}, torch.randn(7, 2, 4, 8)
    wanted, after = torch.zeros(5, 2, 4), states.clone()
    for tokens, source in zip(([1, 2, 3], [4]), sources, strict=True):
        for t, out, state in oracles._steps(states[source], tokens, *inputs, scale=0.5, **gates):
            wanted[t], after[t] = out, state

    states = states.npu()
    out = rule(
        *(each.npu() for each in inputs),
        states,
        **{name: each.npu() for name, each in gates.items()},
        scale=0.5,
        actual_seq_lengths=ints(1, 3, 1),
        ssm_state_indices=ints(*slots),
        num_accepted_tokens=accepted and ints(*accepted),
    )
    assert_close((out.cpu(), states.cpu()), (wanted, after))


def test_attention_over_the_keys_that_the_indexer_chooses():
    query, keys, weights = torch.rand(2, 16), torch.rand(9, 16), torch.rand(2)
    best = (weights @ query @ keys.T).topk(3).indices
    wanted = (query @ keys[best].T / 4).softmax(1) @ keys[best]
    query, keys = query.view(1, 1, 2, 16).npu(), keys.view(1, 9, 1, 16).npu()
    chosen, _ = own.npu_lightning_indexer(query, keys, weights.view(1, 1, 2).npu(), sparse_count=3)
    out, _, _ = own.npu_sparse_flash_attention(query, keys, keys, chosen, 0.25, attention_mode=2)
    assert_close(out.cpu().view(2, 16), wanted)


def test_kimis_delta_attention_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="recurrent_kda"):
        fla_npu.recurrent_kda()
