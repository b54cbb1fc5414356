"""A call is checked once for its signature. Later ones must still be right, or refused."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

import torch_npu
from anynpu.ops.attention.inference import plans

from .calls import Call
from .test_kernels import DECODE, FORMS, SMALL


@pytest.fixture
def checked(monkeypatch, new_plans):
    """The calls that have been checked in full."""
    calls, describe = [], plans.describe
    monkeypatch.setattr(plans, "describe", lambda *args: calls.append(None) or describe(*args))
    return calls


def alike(form):
    """Two calls of one signature, with other numbers and lengths."""
    lengths = [([3, 9, 1], [40, 9, 17]), ([9, 1, 3], [17, 40, 9])]
    calls = [Call(form, [1] * 3 if form.decode else q, k, seed=1) for q, k in lengths]
    for name, tensor in calls[1].arguments.items():
        if torch.is_tensor(tensor):
            assert tensor.shape == calls[0].arguments[name].shape
    return calls


@pytest.mark.parametrize(
    "name",
    [
        *("small", "packed", "padded, bias", "padded, mask and band", "window and sinks"),
        *("decode, left padding", "latent decode", "latent decode, int8", "int8 cache"),
    ],
)
def test_a_second_call_brings_its_own_tensors_and_lengths(name, checked):
    for call in alike(FORMS[name]):
        call.check(*call.run())
    assert len(checked) == 1


def test_a_second_call_writes_its_own_out(checked):
    for call in alike(SMALL):
        keywords = call.on_npu()
        out = [torch.empty_like(keywords["query"]), torch.empty(13, 4, 1, device="npu")]
        call.operator.out(**keywords, out=out)
        call.check(*out)
    assert len(checked) == 1


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_second_call_of_paged_attention(device, checked):
    for call in alike(DECODE):
        lengths = torch.tensor(call.key_lengths, dtype=torch.int32, device=device)
        call.check(call.run_paged_attention(lengths))
    assert len(checked) == 1


def test_a_list_that_is_changed_in_place_is_read_again(checked):
    first, second = alike(SMALL)
    listed = first.arguments["actual_seq_lengths"]
    first.run(), first.run()
    listed[:] = second.arguments["actual_seq_lengths"]
    second.check(*second.run(actual_seq_lengths=listed))


@pytest.mark.parametrize("listed", [[17], [17, 17, 17, 1000]])
def test_a_second_call_may_list_one_length_or_spare_ones(listed, checked):
    call = Call(DECODE, [1] * 3, [17] * 3)
    for _ in range(2):
        call.check(*call.run(actual_seq_lengths_kv=listed))
    assert len(checked) == 1


def test_planned_results_are_new_and_like_the_first(checked):
    call = alike(SMALL)[0]
    keywords = call.on_npu()
    for results in zip(*(call.operator(**keywords) for _ in range(3)), strict=True):
        assert len({each.data_ptr() for each in results}) == 3
        forms = {(t.shape, t.stride(), t.dtype, t.untyped_storage().nbytes()) for t in results}
        assert len(forms) == 1


def test_a_tensor_that_was_both_key_and_value_need_not_stay_so(checked):
    for call in (alike(replace(SMALL, value_is_key=True))[0], alike(SMALL)[1]):
        call.check(*call.run())
    assert len(checked) == 1


def test_a_negated_view_is_another_signature(checked):
    call = alike(SMALL)[0]
    call.run()
    call.check(*call.run(query=torch._neg_view(-call.on_npu()["query"])))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actual_seq_lengths_kv": [1, 65, 1]}, "between 0 and the width of block_table"),
        ({"actual_seq_lengths_kv": [1, -1, 1]}, "but holds -1"),
        ({"actual_seq_lengths_kv": [1, 2**64, 1]}, "between 0 and the width of block_table"),
        ({"actual_seq_lengths_kv": [1, 60, 1]}, "atten_mask must have shape"),
        ({"actual_seq_lengths": [0, 0, 13]}, "atten_mask must have shape"),
        ({"actual_seq_lengths": [5, 3, 13]}, "running totals"),
        ({"actual_seq_lengths": [3, 9, 12]}, "number of tokens in query"),
    ],
)
def test_bad_lengths_are_still_refused(changes, message, checked):
    call = alike(replace(SMALL, mode=0, mask="full"))[0]
    call.run()
    with pytest.raises(RuntimeError, match=message):
        call.run(**changes)


def test_an_out_that_overlaps_an_input_is_still_refused(checked):
    query, key, out = torch.randn(3, 1, 4, 16, device="npu")
    attend = torch_npu.npu_fused_infer_attention_score.out
    attend(query, key, key, out=[out, out])
    with pytest.raises(RuntimeError, match="must not share memory with key"):
        attend(query, key, key, out=[key, out])


def test_a_plan_keeps_no_tensor(checked):
    call = alike(SMALL)[0]
    keywords = call.on_npu()
    tensors = [*call.operator(**keywords), *filter(torch.is_tensor, keywords.values())]
    torch.npu.synchronize()
    storages = [weakref.ref(each.untyped_storage()) for each in tensors]
    del keywords, tensors
    gc.collect()
    assert not any(each() is not None for each in storages)
