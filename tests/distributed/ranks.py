"""Ranks that stay alive and run one test after another, since starting them takes seconds."""

import functools
import importlib
import inspect
import multiprocessing
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_TEST_SECONDS = 300


def on_ranks(check):
    """Makes a test that runs `check(rank, size, ...)` on every rank of the `ranks` fixture."""

    @functools.wraps(check)
    def test(ranks, **arguments):
        ranks.run(check, **arguments)

    _rank, _size, *rest = inspect.signature(check).parameters.values()
    fixture = inspect.Parameter("ranks", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    test.__signature__ = inspect.Signature([fixture, *rest])
    return test


class Ranks:
    def __init__(self, size, folders, *, force_nccl=False):
        self.size, self._folders, self._force_nccl = size, folders, force_nccl
        self._workers = []

    def run(self, check, **arguments):
        if not self._workers:
            self._start()
        try:
            for _, pipe in self._workers:
                pipe.send((check.__module__, check.__name__, arguments))
            waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}
            while waiting:
                ready = multiprocessing.connection.wait(waiting, _TEST_SECONDS)
                assert ready, f"ranks {list(waiting.values())} did not finish"
                rank, failure = waiting.pop(ready[0]), ready[0].recv()
                assert failure is None, f"rank {rank} failed:\n{failure}"
        except BaseException:
            self.kill()  # the others may be waiting for it
            raise

    def kill(self):
        while self._workers:
            process, _ = self._workers.pop()
            process.kill()
            process.join()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        meeting = self._folders.mktemp("ranks") / "store"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, meeting, self._force_nccl, theirs)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))


def _serve(rank, size, meeting, force_nccl, pipe):
    # What a launcher sets, for accelerate.
    os.environ.update(LOOPBACK, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(LOCAL_WORLD_SIZE=str(size), ANYNPU_DEVICE_COUNT=str(max(size, 2)))
    torch.set_num_threads(1)
    import torch_npu  # noqa: F401

    if force_nccl:
        from anynpu.distributed import backend

        os.environ["NCCL_HOSTID"] = f"host{rank}"  # NCCL refuses one host's GPU twice
        backend.each_has_a_gpu = lambda gpus: True
    torch.npu.set_device(rank)
    dist.init_process_group(
        "hccl",
        init_method=f"file://{meeting}",
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=120),
        device_id=torch.device("npu", rank),
    )
    while True:
        module, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            inspect.unwrap(getattr(importlib.import_module(module), name))(rank, size, **arguments)
            torch.npu.synchronize()
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


def backend_of(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("npu"))


def assert_same(actual, expected, **tolerances):
    """`actual` is on npu, and `expected` on the CPU."""
    for tensor in actual if isinstance(actual, list | tuple) else [actual]:
        assert tensor.device.type == "npu", tensor.device
    torch.testing.assert_close(actual, expected, check_device=False, **tolerances)
