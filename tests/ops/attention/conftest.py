import pytest
import torch

import anynpu
from anynpu.engines.cuda import gpu
from anynpu.ops.attention import cuda, decode, description, items, launch, reference, triton


def use_reference(monkeypatch):
    """Makes the reference run the forms that have a kernel too."""
    monkeypatch.setattr(launch, "has_kernel", lambda _: False)
    monkeypatch.setattr(launch, "backward", reference.backward)


def use_triton(monkeypatch):
    """Takes the CUDA kernels away from the cuda engine."""
    monkeypatch.setattr(cuda, "_KERNELS", (triton,))
    monkeypatch.setattr(decode, "launch", lambda _: False)


@pytest.fixture
def reference_only(monkeypatch):
    use_reference(monkeypatch)


@pytest.fixture
def triton_only(request, monkeypatch, new_plans):
    """The Triton kernels do both passes. On cpu they are interpreted."""
    if anynpu.engine_name() == "cpu":
        request.getfixturevalue("interpret")
        monkeypatch.setattr(gpu.Gpu, "has_pdl", False)  # the interpreter runs no PTX
        monkeypatch.setattr(launch, "kernels", lambda: cuda)
        monkeypatch.setattr(items, "key_lengths_of", key_lengths_on_cpu)
    use_triton(monkeypatch)
    monkeypatch.setattr(cuda, "suits_pytorch", lambda *_: False)


@pytest.fixture
def new_plans():
    """For a test that changes what plans would remember."""
    description.memo_of.cache_clear()
    yield
    description.memo_of.cache_clear()


def key_lengths_on_cpu(call):
    return torch.as_tensor(call.key_lengths, dtype=torch.int32, device=call.out.device)


@pytest.fixture
def submitted(monkeypatch):
    """The descriptions that the engine's kernels have taken so far."""
    calls, submit = [], launch.kernels().submit

    def spy(call):
        calls.append(call)
        submit(call)

    monkeypatch.setattr(launch.kernels(), "submit", spy)
    return calls
