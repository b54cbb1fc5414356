"""What the core reads from a call's arguments, for the calls that are planned or repeated."""

import pytest
import torch

from anynpu.native import core


@pytest.fixture
def plain():
    return torch.zeros(64, device="npu")[:16].view(4, 4)


def moved(tensor, elements):
    return tensor.as_strided(tensor.shape, tensor.stride(), elements)


def unlike(plain):
    """No two have one signature."""
    return [
        *(plain, plain.T, plain[:2], plain[None], plain.view(torch.int32), moved(plain, 1)),
        *(plain.cpu(), plain.to("npu:1"), torch._neg_view(plain)),
        *(plain.cpu().cfloat(), plain.cpu().cfloat().conj()),
        *(None, "BSH", "TND", torch.int8, 0, 1, 128, -1, 2**64, 2**65, 0.5, 0.25, [], [1], [1, 1]),
    ]


@pytest.mark.parametrize("key_of", [core.signature_of, core.binding_of])
def test_a_key_tells_values_and_names_apart(key_of, plain):
    values = unlike(plain)
    assert len({key_of([each]) for each in values}) == len(values)
    assert key_of([None, 1]) != key_of([1, None])
    assert key_of({"a": 1, "b": plain}) == key_of({"a": 1, "b": plain})
    assert key_of({"a": 1, "b": plain}) != key_of({"c": 1, "b": plain})


def test_only_a_binding_has_addresses_and_what_lists_hold(plain):
    for one, other in [(plain, moved(plain, 16)), ([1, 2], [1, 3]), ([plain], [plain.T])]:
        assert core.signature_of([one]) == core.signature_of([other])
        assert core.binding_of([one]) != core.binding_of([other])


def test_a_host_tensor_is_bound_like_nothing():
    host = torch.zeros(2)
    assert core.binding_of(host) != core.binding_of(host)


def test_kinds_name_each_type_in_a_list(plain):
    kinds = (("b",), torch.Tensor, frozenset(), frozenset((int, float)))
    assert core.kinds_of((plain, []), {"b": [1, 1, 0.5, 1]}) == (True, kinds)


@pytest.mark.parametrize("wrong", [-1, 10, 2**64, 1.0, None])
def test_lengths_have_bounds(wrong):
    assert core.lengths_up_to(9, [0, 9]) == (0, 9)
    assert core.lengths_up_to(9, [0, wrong]) is None


def test_a_procedure_checks_its_arguments(plain):
    call = core.Procedure("aten::_assert_async").call
    call((plain[0, 0] + 1,))
    for arguments, message in [((), "takes 1 arguments, but got 0"), ((1,), "a tensor, but got")]:
        with pytest.raises(TypeError, match=message):
            call(arguments)
