import pytest

import anynpu
from anynpu.fusion.emitters import contract
from anynpu.fusion.resident.form import Resident

from ..fused import as_kernel
from . import emulator

EMULATED_BLOCKS = 5


@pytest.fixture(autouse=True)
def built(monkeypatch, uncompiled):
    """Gives the resident kernels that were built. On cpu they are emulated."""
    nodes, emitter = [], contract.emitter()
    build_others, is_emulated = emitter.build, anynpu.engine_name() == "cpu"

    def build(node, *how):
        if not isinstance(node, Resident):
            return build_others(node, *how)
        nodes.append(node)
        if is_emulated:
            return as_kernel(emulator.launcher(node, EMULATED_BLOCKS), node.written)
        return build_others(node, *how)

    if is_emulated:
        monkeypatch.setattr(emitter, "resident_blocks", lambda _: EMULATED_BLOCKS)
    monkeypatch.setattr(emitter, "build", build)
    return nodes
