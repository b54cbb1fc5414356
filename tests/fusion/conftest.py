import functools

import pytest

import anynpu
from anynpu.engines.contract import Hardware
from anynpu.fusion import form, optimizer
from anynpu.fusion.emitters import contract, inductor

from .fused import as_kernel


@pytest.fixture
def uncompiled(monkeypatch):
    """Runs are computed by eager PyTorch, which spares seconds of compiling for each.

    Gives the runs that were built.
    """
    built, build = [], contract.emitter().build

    def build_eagerly(node, *how):
        if not isinstance(node, form.Run):
            return build(node, *how)
        built.append(node)
        return as_kernel(lambda tensors: inductor.compute(node, *tensors), node.written)

    monkeypatch.setattr(contract.emitter(), "build", build_eagerly)
    monkeypatch.setattr(optimizer, "_kernels", {})
    return built


@pytest.fixture
def gemv(monkeypatch, uncompiled):
    """The cuda engine's GEMV, and no resident kernel. On cpu it runs in Triton's interpreter."""
    monkeypatch.setattr(contract.emitter(), "resident_blocks", lambda _: 0)
    if anynpu.engine_name() == "cuda":
        return
    from anynpu.compiler.user_kernels import interpreter
    from anynpu.fusion.emitters import cuda
    from anynpu.fusion.emitters.cuda import gemv, kernels

    class Interpreted:
        def __getitem__(self, grid, kernel=kernels.gemv):
            return lambda *given, **_: interpreter.launch(
                kernel, grid, dict(zip(kernel.arg_names, given, strict=True))
            )

    build_others = contract.emitter().build

    def build(node, *how):
        if not isinstance(node, form.Gemm):
            return build_others(node, *how)
        kernel = gemv.Gemv(node, Hardware("", 0, 1, 0), uses_pdl=False)
        return as_kernel(functools.partial(kernel.launch, gemv.Tile(16, 4, 2)), [node.out.position])

    monkeypatch.setattr(kernels, "gemv", Interpreted())
    monkeypatch.setattr(contract.emitter(), "serves", cuda.serves)
    monkeypatch.setattr(contract.emitter(), "build", build)
