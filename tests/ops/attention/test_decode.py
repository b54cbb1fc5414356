"""The CUDA kernels for decoding. On cpu they are emulated."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import anynpu
from anynpu.engines.cuda import gpu, nvrtc
from anynpu.ops.attention import decode, items, launch
from anynpu.ops.attention.decode.forms import source_of

from ...engines import emulator
from .calls import Call, Form
from .conftest import key_lengths_on_cpu

PAGED = Form(dtype=torch.bfloat16, heads=16, kv_heads=8, size=128, pool=3, block=48, mode=3)
IN_RUNS = replace(PAGED, layout="BNSD", decode=True, mode=0, pool=5, block=32)
MLA = {"heads": 16, "kv_heads": 1, "size": 512, "rope": 64, "value_is_key": True}
LATENT = replace(PAGED, block=96, **MLA)
FORMS = {
    "packed": PAGED,
    "groups of 11, heads of 72": replace(PAGED, dtype=torch.float16, heads=44, kv_heads=4, size=72),
    "int8": replace(PAGED, bits=8, size=80, heads=6, kv_heads=1),
    "int8 in runs, one scale": replace(IN_RUNS, bits=8, kv_heads=2, grains=("tensor", "tensor")),
    "MLA": LATENT,
    "MLA of 4 heads, in runs": replace(IN_RUNS, dtype=torch.float16, **MLA | {"heads": 4}),
}
# Whole in a range, in many, empty, and more than a lane for each.
KEYS = [301, 0, 16, 1, 47, *[3] * 30, 130]

pytestmark = pytest.mark.skipif(
    anynpu.engine_name() == "cuda" and not all(each.has_wgmma for each in gpu.visible()),
    reason="only a Hopper GPU runs the kernel",
)


@pytest.fixture
def served(monkeypatch, new_plans):
    """Gives the form of each plan. The GPU has 3 processors."""
    forms, kernels = [], decode._kernels

    def emulated(form, _device):
        source = source_of(form, emulator.PRIMITIVES)
        return [
            SimpleNamespace(
                launch_early=functools.partial(lambda run, *given: run(*given, 1), each)
            )
            for each in emulator.kernels(source, "decode", "merge")
        ]

    def attend(call):
        if not decode.launch(call):
            launch.reference.attend(call)

    if anynpu.engine_name() == "cpu":
        kernels = emulated
        monkeypatch.setattr(items, "key_lengths_of", key_lengths_on_cpu)
        monkeypatch.setattr(
            launch.kernels(), "submit", functools.partial(launch.submit_as_task, attend)
        )
    monkeypatch.setattr(gpu, "of", lambda _: replace(gpu.SAMPLES[90], processors=3))
    monkeypatch.setattr(
        decode, "_kernels", lambda *given: forms.append(given[0]) or kernels(*given)
    )
    return forms


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("keys", [KEYS, [700]], ids=["ragged", "one"])
def test_it_agrees_with_float64(name, keys, served):
    """Unused storage holds NaN."""
    call = Call(FORMS[name], [1] * len(keys), keys)
    call.check(*call.run(strided=len(keys) == 1))
    assert served


def test_more_lengths_than_a_launch_can_list(served):
    keys = [1 + each % 20 for each in range(decode.MOST_LISTED + 1)]
    call = Call(FORMS["int8"], [1] * len(keys), keys)
    call.check(*call.run())
    assert served


@pytest.mark.parametrize("block", [-1, 2**31 - 1])
def test_a_block_outside_the_pool_is_reported(block, served):
    Call(PAGED, [1], [300]).check_bad_block(5, block)
    assert served


@pytest.mark.parametrize(
    "changes",
    [
        {"size": 256},
        {"size": 68},
        {"kv_heads": 4},
        MLA,
        MLA | {"block": 32, "heads": 32},
        MLA | {"block": 32, "value_is_key": False},
        {"block": 8},
        {"sinks": True},
        {"mode": 4, "window": (9, 0)},
    ],
    ids=str,
)
def test_what_it_leaves_to_triton(changes, served):
    call = Call(replace(PAGED, **changes), [1], [40])
    call.check(*call.run())
    assert not served


@pytest.mark.parametrize("name", ["packed", "int8 in runs, one scale", "MLA"])
def test_it_compiles_with_no_spills(name, served):
    Call(FORMS[name], [1], [1]).run()
    report = nvrtc.build(nvrtc.stored(source_of(served[0])), "sm_90", {})[1]
    assert report.count(" 0 bytes spill stores") == 2
