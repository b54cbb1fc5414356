"""Whole decode steps of transformers' models, each as one kernel."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from anynpu.engines.cuda import gpu, nvrtc
from anynpu.fusion.emitters.cuda import resident
from anynpu.fusion.emitters.cuda.resident import source
from anynpu.fusion.emitters.cuda.resident.geometry import Geometry
from benchmarks import unmodified

from ..fused import capture, optimize, tasks
from .common import SMALL, error, planned

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def step_of(model, batch, context=40, **sizes):
    model = dataclasses.replace(model, **SMALL | sizes).build(torch.device("npu"))
    return unmodified.decode_step(model, batch, context)


@pytest.mark.parametrize(
    ("model", "batch"),
    [(unmodified.LLAMA_1B, 1), (unmodified.QWEN3_1_7B, 3), (unmodified.QWEN2_7B, 18)],
    ids=lambda each: getattr(each, "kind", each),
)
def test_a_step_is_one_kernel_and_always_gives_the_same(model, batch, built):
    step = step_of(model, batch)
    expected = step()
    graph, logits = capture(step)
    optimize(graph)
    graph.replay()
    first = logits.clone()
    logits.zero_()
    graph.replay()

    assert [each["name"] for each in tasks(graph)] == ["aten::_foreach_copy_", "super_kernel_0"]
    assert len(built) == 1
    assert error(first, expected) < 0.01
    assert torch.equal(logits, first)


@pytest.mark.parametrize("arch", [86, 90])
def test_it_compiles_for_a_gpu_and_on_hopper_keeps_to_registers(arch, tmp_path):
    if not nvrtc.version():
        pytest.skip("needs NVRTC")
    step, target = step_of(unmodified.QWEN3_1_7B, 4, layers=1), gpu.SAMPLES[arch]
    step()
    graph, _logits = capture(step)
    (node,) = planned(graph, target.processors)
    code = tmp_path / "resident.cu"
    code.write_text(source.write(Geometry(node, target.processors, target.shared_memory)))
    cubin, report = nvrtc.build(code, f"sm_{arch}", {})
    assert cubin.startswith(b"\x7fELF") and "warning" not in report
    assert report.count("Function properties") == 1  # a call would put the block in local memory
    assert " 0 bytes spill stores" in report or not target.has_wgmma


@pytest.fixture
def as_on_ampere(monkeypatch, tmp_path):
    """Resident kernels are an A10's, and the driver compiles their PTX for the GPU that is here."""
    from cuda.bindings import nvrtc as bindings

    own, a10 = gpu.visible()[0], gpu.SAMPLES[86]
    if own.capability < a10.capability:
        pytest.skip("needs a GPU that runs sm_86's PTX")
    a10 = dataclasses.replace(a10, processors=min(a10.processors, own.processors))
    monkeypatch.setenv("ANYNPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(resident, "gpu", SimpleNamespace(of=lambda _: a10))
    monkeypatch.setattr(bindings, "nvrtcGetCUBINSize", bindings.nvrtcGetPTXSize)
    monkeypatch.setattr(bindings, "nvrtcGetCUBIN", bindings.nvrtcGetPTX)


@pytest.mark.only_on("cuda", reason="the emulator has none of Ampere's instructions")
@pytest.mark.parametrize(
    ("model", "batch"),
    [(unmodified.LLAMA_1B, 1), (unmodified.QWEN3_1_7B, 8), (unmodified.LLAMA_8B, 32)],
    ids=lambda each: getattr(each, "name", each),
)
def test_amperes_kernel_computes_a_layer_of_full_width(model, batch, as_on_ampere, built, tmp_path):
    model = dataclasses.replace(model, layers=1, vocabulary=1000).build(torch.device("npu"))
    step = unmodified.decode_step(model, batch, 300)
    expected = step()
    graph, logits = capture(step)
    optimize(graph)
    graph.replay()

    (loaded,) = tmp_path.rglob("*.cubin")
    assert b".target sm_86" in loaded.read_bytes() and len(built) == 1
    assert error(logits, expected) < 0.02


def test_a_layer_has_six_barriers_and_layers_share_their_stages():
    nodes = []
    for layers in (3, 5):
        step = step_of(unmodified.LLAMA_1B, 1, layers=layers)
        step()
        graph, _logits = capture(step)
        nodes += planned(graph, 132)
    assert len(nodes[1].phases) - len(nodes[0].phases) == 2 * 6
    assert len(nodes[1].stages) == len(nodes[0].stages)
