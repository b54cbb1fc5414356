"""Eager launches: their place on a stream and in a graph, tuning, and bad input."""

import inspect
import logging
from collections import namedtuple

import pytest
import torch
import triton
import triton.language as tl
from torch.library import wrap_triton
from torch.testing import assert_close
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_npu import npu

from . import kernels
from .kernels import axpy, blocks, run_axpy


def test_importing_torch_npu_does_not_import_triton(run_python):
    run_python("import sys, torch_npu; assert 'triton' not in sys.modules")


@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
def test_a_kernel_runs_on_its_tensors_device(device):
    x, y = torch.randn(2, 100, device=device)
    assert_close(run_axpy(x, y), 2 * x + y)
    assert_close(run_axpy(x, y, 3.0, BLOCK=64, num_warps=2), 3 * x + y)


def test_wrap_triton_and_triton_op_run_eagerly(x, y):
    assert_close(run_axpy(x, y, kernel=wrap_triton(axpy), BLOCK=32), 2 * x + y)
    x.requires_grad_()
    result = kernels.axpy_operator(x, y, 3.0)
    result.sum().backward()
    assert_close((result, x.grad), (3 * x + y, torch.full_like(x, 3)))


def test_a_launch_keeps_its_place_on_a_held_stream(x, y, hold):
    expected, out, programs = 2 * (x + 1) + y, torch.zeros_like(x), [4]
    npu.synchronize()
    with npu.stream(npu.Stream()):
        gate = hold()
        x.add_(1)
        axpy[lambda meta: programs](x, y, out, 100, 2.0)
        x.zero_()
    programs[0] = 0
    assert not out.any()
    gate.open()
    npu.synchronize()
    assert_close(out, expected)


def test_a_captured_launch_runs_at_each_replay(x, y):
    graph, total = npu.NPUGraph(), torch.zeros_like(x)
    with npu.graph(graph):
        kernels.accumulate[(4,)](32, run_axpy(x + 1, y), total, 100)
    assert not total.any()
    x.normal_()
    graph.replay()
    graph.replay()
    assert_close(total, 2 * (2 * (x + 1) + y))


def test_a_task_group_replaces_a_launch(x, y):
    graph, gate, updates, out = (
        npu.NPUGraph(),
        npu.ExternalEvent(),
        npu.Stream(),
        torch.zeros_like(x),
    )
    with npu.graph(graph):
        gate.wait()
        gate.reset()
        npu.graph_task_group_begin(npu.current_stream())
        axpy[(1,)](x, y, out, 10, 2.0)
        handle = npu.graph_task_group_end(npu.current_stream())
        result = out + 1
    for count, alpha in [(50, 3.0), (100, -1.0)]:
        npu.synchronize()
        graph.replay()
        with npu.stream(updates):
            npu.graph_task_update_begin(updates, handle)
            axpy[kernels.grid_over(count)](x, y, out, count, alpha)
            npu.graph_task_update_end(updates)
        gate.record(updates)
        assert_close(result[:count], (alpha * x + y + 1)[:count])
    with npu.stream(updates):
        npu.graph_task_update_begin(updates, handle)
        kernels.accumulate[(4,)](32, x, out, 100)
        with pytest.raises(RuntimeError, match=r"\[triton::axpy\], but got \[triton::accumulate\]"):
            npu.graph_task_update_end(updates)


Operands = namedtuple("Operands", ["source", "rest"])


@triton.jit
def scale_nested(operands):
    offsets = tl.arange(0, 16)
    tl.store(operands.rest[0] + offsets, tl.load(operands.source + offsets) * operands.rest[1])


def test_tensors_in_tuples_and_reinterpreted_tensors_are_found(x, hold):
    bits, out = x.view(torch.int32), torch.zeros(16, device="npu")
    expected = -3 * x[:16]
    gate = hold()
    x.neg_()
    scale_nested[(1,)](Operands(triton.reinterpret(bits, tl.float32), (out, 3)))
    gate.open()
    assert_close(out, expected)


@triton.jit
def double_tile(source, target):
    target.store([0, 0], 2 * source.load([0, 0]))


def test_tensor_descriptors_are_taken_as_they_are_at_the_launch(hold):
    source, target = torch.randn(16, 32, device="npu"), torch.zeros(16, 32, device="npu")
    descriptors = [TensorDescriptor.from_tensor(each, [8, 32]) for each in (source, target)]
    gate = hold()
    double_tile[(1,)](*descriptors)
    for descriptor in descriptors:
        descriptor.block_shape[0] = 16
    gate.open()
    assert_close(target[:8], 2 * source[:8])
    assert not target[8:].any()


def test_each_key_has_its_winner_on_any_stream():
    run = kernels.parity_reporter()
    with npu.stream(npu.Stream()):
        assert [run(torch.empty(n, device="npu")).item() for n in (2, 3, 2)] == [0, 1, 0]


def test_tuning_restores_and_zeroes_what_it_is_told_to(x):
    restoring = kernels.tuned_accumulate(16, 64, restore_value=["total"])
    assert_close(restoring(x, torch.ones_like(x)), x + 1)
    zeroing = kernels.tuned_accumulate(16, 64, reset_to_zero=["total"])
    assert_close(zeroing(x, torch.ones_like(x)), x)
    assert_close(zeroing(x, torch.ones_like(x)), x + 1)


@pytest.mark.parametrize("deferral", ["held", "captured"])
def test_a_launch_that_cannot_be_timed_takes_the_first_config(deferral, hold, caplog):
    run, x = kernels.parity_reporter(), torch.empty(3, device="npu")
    with caplog.at_level(logging.WARNING):
        if deferral == "held":
            gate = hold()
            untuned = run(x)
            gate.open()
        else:
            with npu.graph(graph := npu.NPUGraph()):
                untuned = run(x)
            graph.replay()
    assert "report_parity is launched with its first config" in caplog.text
    assert (untuned.item(), run(x).item()) == (0, 1)
    with npu.graph(graph := npu.NPUGraph()):
        tuned = run(x)
    graph.replay()
    assert tuned.item() == 1


def test_hooks_and_heuristics_get_npu_tensors(x, y):
    seen = set()
    configs = blocks(16, 64, pre_hook=lambda named: seen.add((named["x"].is_npu, named["BLOCK"])))
    kernel = triton.heuristics({"alpha": lambda named: 5.0 * named["y"].is_npu})(axpy)
    out = torch.empty_like(x)
    triton.autotune(configs, key=["n"])(kernel)[kernels.grid_over(100)](x, y, out, 100)
    assert seen == {(True, 16), (True, 64)}
    assert_close(out, 5 * x + y)


def test_tritons_own_timer_runs(x, y):
    assert triton.testing.do_bench(lambda: run_axpy(x, y), warmup=1, rep=1) > 0


@pytest.mark.parametrize(("device", "shown"), [("cpu", "cpu and npu:0"), ("npu:1", "0 and npu:1")])
def test_tensors_of_several_devices_are_refused(device, shown, x, y):
    with pytest.raises(ValueError, match=f"axpy takes tensors of one npu, but .*{shown}"):
        run_axpy(x, y.to(device))


def test_host_tensors_are_refused(x):
    with pytest.raises(ValueError, match=r"takes npu tensors|cpu tensor"):
        run_axpy(x.cpu(), x.cpu())


@pytest.mark.parametrize("grid", [4, (), (1, 1, 1, 1), (-1,), (1.5,)])
def test_a_bad_grid_is_refused_at_once(grid, x, hold):
    hold()
    with pytest.raises(ValueError, match="grid of the Triton kernel axpy must be"):
        axpy[grid](x, x, x, 100, 1.0)


def test_bad_arguments_are_refused_at_once(x, hold):
    hold()
    with pytest.raises(TypeError, match="axpy: missing a required argument: 'alpha'"):
        axpy[(1,)](x, x, x, 100)
    with pytest.raises(TypeError, match="axpy: multiple values for argument 'n'"):
        axpy[(1,)](x, x, x, 100, 1.0, 32, n=100)


def test_an_empty_grid_launches_nothing():
    empty = torch.empty(0, device="npu")
    assert run_axpy(empty, empty).shape == (0,)


@pytest.mark.only_on("cuda", reason="on cpu, a launch returns nothing")
def test_a_captured_launch_returns_its_compiled_kernel(x, y):
    kernel = triton.jit(axpy.fn)  # threads that race to compile a shared one leave several copies
    compiled = kernel[(4,)](x, x, y, 100, 2.0)
    with npu.graph(npu.NPUGraph()):
        captured = kernel[(4,)](x, x, y, 100, 2.0)
    assert captured is compiled
    assert compiled.n_regs > 0


@pytest.mark.only_on("cuda", reason="there is no other device for Triton")
def test_the_engines_own_tensors_are_left_to_triton(x, y):
    assert_close(run_axpy(x.cpu().cuda(), y.cpu().cuda()).cpu(), (2 * x + y).cpu())
    assert axpy[(4,)](x, y, torch.empty_like(x), 100, 2.0).n_regs > 0
    assert "ptx" in axpy.warmup(x, y, x, 100, 2.0, grid=(4,)).asm
    ours = triton.jit(axpy.fn)
    ours.__module__ = "anynpu.ops"
    run_axpy(x.cpu().cuda(), y.cpu().cuda(), kernel=ours)
    assert ours.run.__func__ is inspect.unwrap(triton.JITFunction.run)
