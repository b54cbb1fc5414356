"""Super kernels on the cuda engine.

A resident kernel is CUDA C++. Beside those, runs are Inductor's Triton, and GEMVs our own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from anynpu import engines, upstream
from anynpu.device import streams
from anynpu.engines import cache
from anynpu.engines.cuda import gpu
from anynpu.fusion import form
from anynpu.fusion.emitters import attention, inductor
from anynpu.fusion.emitters.contract import Kernel
from anynpu.fusion.emitters.cuda import gemv, resident
from anynpu.fusion.resident.form import Resident
from anynpu.native import core

LANES = len(streams.REWRITE_STREAMS)
TAKES_INDICES = True

SETTINGS = {
    "coordinate_descent_tuning": True,
    # Kernels that do not depend on each other share a launch.
    "combo_kernels": True,
    "benchmark_combo_kernel": False,
}

serves = gemv.fits


def resident_blocks(index: int) -> int:
    return resident.processors(engines.current().device(index))


def build(node: form.Node | Resident, index: int, early: bool) -> Kernel:
    if isinstance(node, form.DenseAttention | form.PagedAttention):
        return attention.build(node)
    device = engines.current().device(index)
    uses_pdl = early and gpu.of(device).has_pdl
    with torch.cuda.device(device):
        if isinstance(node, Resident):
            launch, code = resident.build(node, device)
            return Kernel(_submitter(launch, node.written), code)
        if isinstance(node, form.Gemm):
            return _build_gemv(node, device, uses_pdl)
        return _build_run(node, device, uses_pdl)


def _build_gemv(gemm: form.Gemm, device: torch.device, uses_pdl: bool) -> Kernel:
    kernel = gemv.Gemv(gemm, gpu.of(device), uses_pdl)
    launch = functools.partial(kernel.launch, kernel.best_tile(device))
    _warm_up(launch, kernel.scratch(device))
    return Kernel(_submitter(launch, [gemm.out.position]), kernel.code)


def _build_run(run: form.Run, device: torch.device, uses_pdl: bool) -> Kernel:
    key = run, device, gpu.of(device).name, triton.__version__, uses_pdl, SETTINGS
    code = cache.stored(inductor.keyed(key), ".py", lambda: write_run(run, device, uses_pdl))
    call = inductor.load(code).call
    _warm_up(call, [layout.zeros(device) for layout in run.arguments])
    return Kernel(_submitter(call, run.written), code)


def write_run(run: form.Run, device: torch.device, uses_pdl: bool) -> str:
    source = inductor.write(run, device, {**SETTINGS, "triton.enable_pdl": uses_pdl})
    return wait_in_each_kernel(source) if uses_pdl else source


def wait_in_each_kernel(source: str) -> str:
    # Inductor waits only for what its previous kernel wrote, and a kernel that loads nothing may
    # not wait at all. Then the next could overtake both.
    wait = "    tl.extra.cuda.gdc_wait()\n    tl.extra.cuda.gdc_launch_dependents()\n"
    heading = r"^def triton_\w*\(.*\):\n"
    return upstream.edit(source, heading, lambda found: found[0] + wait, each=r"\.triton\(")


def _warm_up(launch: Callable[[list[Tensor]], object], scratch: list[Tensor]) -> None:
    """The first launch compiles and tunes, which a capture cannot."""
    launch(scratch)
    torch.cuda.current_stream().synchronize()


def _submitter(
    launch: Callable[[list[Tensor]], object], written: list[int]
) -> Callable[[str, list[Tensor]], None]:
    def run(tensors: list[Any]) -> list[Any]:
        launch(tensors)
        return []

    def submit(name: str, tensors: list[Tensor]) -> None:
        core.Task(run, tensors[0].get_device(), written, (), lambda _: [], name=name).submit(
            tensors
        )

    return submit
