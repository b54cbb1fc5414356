import pytest

from anynpu.ops.attention.inference import launch


@pytest.fixture
def reference_only(monkeypatch):
    """Makes the reference run the forms that have a kernel too."""
    if hasattr(launch, "kernels"):
        monkeypatch.setattr(launch.kernels(), "accepts", lambda _: False)


@pytest.fixture
def submitted(monkeypatch):
    """The descriptions that the engine's kernels have taken so far."""
    if not hasattr(launch, "kernels"):
        pytest.skip("the engine has no attention kernels")
    calls, submit = [], launch.kernels().submit

    def spy(call, *rest):
        calls.append(call)
        return submit(call, *rest)

    monkeypatch.setattr(launch.kernels(), "submit", spy)
    return calls
