"""Builds and launches a resident kernel.

geometry.py   who computes what
source.py, bodies.py   its CUDA C++, which begins with the headers here
tables.py   its addresses
"""

import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anynpu.device import faults
from anynpu.engines.cuda import constants, gpu, nvrtc
from anynpu.fusion.emitters.cuda.resident import source, tables
from anynpu.fusion.emitters.cuda.resident.geometry import ALL_THREADS, TILE, Geometry
from anynpu.fusion.resident import form
from anynpu.native import core

_SHARED_BYTES = 227 * 1024
_PACE = 0.92  # of the memory's peak
_PACE_AT_A_BARRIER = 0.7
_LOOKAHEAD_SHARE = 0.16  # of the L2 cache


class Pace(NamedTuple):
    """See `Arguments` in blocks.cuh."""

    page_time: int
    lookahead: int
    slow_page_time: int


def processors(device: torch.device) -> int:
    """0 if it cannot run one."""
    own = gpu.of(device)
    return own.processors if own.has_bf16 and nvrtc.version() else 0


def build(node: form.Resident, device: torch.device) -> tuple[Callable[[list[Tensor]], None], Path]:
    """A function of the engine's tensors, and its code."""
    own = gpu.of(device)
    layout = Geometry(node, own.processors, min(own.shared_memory, _SHARED_BYTES))
    code = nvrtc.stored(source.write(layout))
    kernel = nvrtc.Kernel(code, source.NAME, f"sm_{own.arch}", {}, layout.shared_memory)
    pace = _pace(layout, device)

    def upload(table: np.ndarray) -> Tensor:
        uploaded = constants.upload(table, device)
        core.keep_for_kernels(uploaded)
        return uploaded

    def launch(tensors: list[Tensor]) -> None:
        packed, _kept = arguments(layout, pace, tensors, upload)
        kernel.launch(layout.blocks, ALL_THREADS, packed, together=True)

    return launch, code


def arguments(
    layout: Geometry, pace: Pace, tensors: list[Tensor], upload: Callable[[np.ndarray], Tensor]
) -> tuple[bytes, list[Tensor]]:
    """Also the tensors that they point to, besides those given."""
    node = layout.node
    workspace = tensors[0].new_empty(node.workspace, dtype=torch.uint8)

    def address(place: form.Place) -> int:
        memory = workspace if place.tensor is None else tensors[place.tensor]
        return memory.data_ptr() + place.offset

    reads = tables.reads(layout, address)
    made = tables.records(layout, address), reads, np.zeros(16, np.uint64)
    uploaded = [upload(each.view(np.uint8)) for each in made]
    slots = [faults.address(each) for each in source.messages_of(node)]
    packed = struct.pack(
        f"=4Q5i4x{len(slots)}Q",
        *map(Tensor.data_ptr, uploaded),
        *(0, len(node.phases), reads.shape[1], *pace),
        *slots,
    )
    return packed, [workspace, *uploaded]


def _pace(layout: Geometry, device: torch.device) -> Pace:
    if not gpu.of(device).has_wgmma:  # its timer may tick only once in a microsecond
        return Pace(0, 0, 0)
    facts = torch.cuda.get_device_properties(device)
    # The clock is in kHz, and memory moves data twice in each cycle.
    bytes_per_ns = 2e-6 * facts.memory_clock_rate * facts.memory_bus_width / 8
    waiting = _LOOKAHEAD_SHARE * facts.L2_cache_size / layout.blocks
    usual, slow = (
        round(4096 * layout.blocks / (x * bytes_per_ns)) for x in (_PACE, _PACE_AT_A_BARRIER)
    )
    return Pace(usual, round(waiting / (TILE * layout.chunk)), slow)
