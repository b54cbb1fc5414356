"""`torch_npu.<name>` skips the dispatcher only where nobody can tell."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import anynpu
import torch_npu
from anynpu.ops.attention.inference import plans
from anynpu.ops.core import record

from ..cases import CASES, over

# On a GPU their sums have no fixed order, so two calls differ in the last bit.
SUMMED_BY_ATOMICS = (
    "npu_deformable_conv2dbk",
    "npu_roi_alignbk",
    "npu_sparse_lightning_indexer_grad_kl_loss",
)


@pytest.fixture
def x():
    return torch.randn(2, 4, device="npu")


@over(case for case in CASES if not case.record.is_composite)
def test_it_gives_what_the_dispatcher_does_without_it(case, monkeypatch):
    given = case.on_npu()
    expected = given.operator._op(*given.args, **given.kwargs)
    monkeypatch.setattr(given.operator, "_op", None)
    tolerance = 1e-6 if case.name in SUMMED_BY_ATOMICS and anynpu.engine_name() == "cuda" else 0
    torch.testing.assert_close(case.on_npu().run(), expected, rtol=tolerance, atol=tolerance)


def test_autograd_finds_a_tensor_in_a_list_or_a_keyword(x):
    parts = [x, x.clone().requires_grad_()]
    with_list = torch_npu.npu_attention_update([x[:, 0]] * 2, parts, 0)[0]
    with_keyword = torch_npu.npu_rms_norm(x, gamma=torch.nn.Parameter(x[0]))[0]
    assert with_list.requires_grad
    assert with_keyword.requires_grad


@pytest.fixture
def calls(monkeypatch):
    """For each run of `npu_swiglu`'s definition, whether autocast was on."""
    (swiglu,) = (each for each in record.records if each.name == "npu_swiglu")
    seen, definition = [], swiglu.definition

    def spy(*args, **kwargs):
        seen.append(torch.is_autocast_enabled("npu"))
        return definition(*args, **kwargs)

    torch_npu.npu_swiglu(torch.ones(2, 4, device="npu"))
    monkeypatch.setattr(swiglu, "definition", spy)
    return seen


def test_a_definition_may_be_replaced_after_a_call(calls, x):
    torch_npu.npu_swiglu(x)
    assert calls == [False]


def test_autocast_stops_at_the_definition(calls, x):
    with torch.autocast("npu"):
        torch_npu.npu_swiglu(x)
    assert calls == [False]


def test_only_a_call_that_autograd_would_follow_takes_care(x, monkeypatch):
    careful, parameter = [], torch.nn.Parameter(x)
    monkeypatch.setattr(record.Operator, "run_with_care", lambda _, x: careful.append(x))
    torch_npu.npu_swiglu(x)
    with torch.no_grad():
        torch_npu.npu_swiglu(parameter)
    assert not careful
    torch_npu.npu_swiglu(parameter)
    with forward_ad.dual_level():
        torch_npu.npu_swiglu(forward_ad.make_dual(x, x))
    assert len(careful) == 2


def test_a_meta_tensor_gets_only_shapes(monkeypatch):
    monkeypatch.setattr(plans, "attend", None)
    x = torch.empty(1, 4, 16, device="meta")
    assert torch_npu.npu_fused_infer_attention_score(x, x, x)[0].is_meta


def test_the_profiler_sees_the_operator(x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch_npu.npu_swiglu(x)
    assert "npu::npu_swiglu" in {each.name for each in profile.events()}


def test_other_types_are_converted_or_refused(x):
    assert torch.equal(torch_npu.npu_swiglu(x, np.int64(0)), torch_npu.npu_swiglu(x, 0))
    for call, message in [
        (lambda: torch_npu.npu_swiglu(x, 0.5), "Expected a value of type 'int' for argument 'dim'"),
        (lambda: torch_npu.npu_swiglu(x, axis=0), "Unknown keyword argument 'axis'"),
        (lambda: torch_npu.npu_rms_norm(x), "missing value for argument 'gamma'"),
        (lambda: torch_npu.npu_rms_norm(x, None), "npu_rms_norm: gamma must be a tensor"),
        (lambda: torch_npu.npu_attention_update([x, 1], [x, x], 0), "for argument 'lse'"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


@pytest.mark.parametrize("kind", [TorchFunctionMode, TorchDispatchMode])
def test_modes_see_the_operator(kind, x):
    seen = []

    class Noting(kind):
        def __torch_function__(self, op, types, args=(), kwargs=None):
            seen.append(op.__name__)
            return op(*args, **kwargs or {})

        __torch_dispatch__ = __torch_function__

    with Noting():
        torch_npu.npu_swiglu(x)
    assert seen[0].startswith("npu_swiglu")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracers_see_the_operator(x):
    def activate(x):
        return torch_npu.npu_swiglu(x)

    assert "npu::npu_swiglu" in str(torch.jit.trace(activate, x).graph)
    assert "ops.npu.npu_swiglu" in torch.fx.symbolic_trace(activate).code


def test_vmap_takes_one_example_at_a_time(x):
    torch.vmap(torch_npu.npu_swiglu)(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad, *torch.autograd.grad(torch_npu.npu_swiglu(x).sum(), x))
