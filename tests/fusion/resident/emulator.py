"""Runs the CUDA C++ of a resident kernel on the cpu engine."""

import itertools

import torch

from anynpu.fusion.emitters.cuda import resident
from anynpu.fusion.emitters.cuda.resident import source
from anynpu.fusion.emitters.cuda.resident.geometry import ALL_THREADS, Geometry

from ...engines import emulator


def launcher(node, blocks):
    """Its launches take blocks, warps and lanes in one order, and then in the other."""
    layout = Geometry(node, blocks, 99 * 1024)
    (kernel,) = emulator.kernels(source.write(layout, emulator.PRIMITIVES), source.NAME)
    orders = itertools.cycle((False, True))

    def launch(tensors):
        packed, (workspace, *_tables) = resident.arguments(
            layout,
            resident.Pace(page_time=4, lookahead=2, slow_page_time=8),
            tensors,
            torch.from_numpy,
        )
        workspace.fill_(0xFF)  # NaN
        kernel(blocks, ALL_THREADS, packed, next(orders))

    return launch
