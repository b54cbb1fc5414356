"""A large all-reduce between two ranks on this machine, against the backend under `hccl`."""

import contextlib
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from benchmarks.harness import Context, Meter, Row, Target, against_plain, timed


def _join(rank: int, kind: str, meeting: str, megabytes: int) -> Callable[[], torch.Tensor]:
    """Returns the step."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    module = torch.get_device_module(kind)
    device = torch.device(kind, rank % module.device_count())
    under_hccl = "nccl" if kind == "cuda" and module.device_count() > 1 else "gloo"
    backend = "hccl" if kind == "npu" else under_hccl
    dist.init_process_group(backend, f"file://{meeting}/store", rank=rank, world_size=2)
    tensor = torch.randn(megabytes * 2**18, generator=torch.Generator().manual_seed(rank))
    tensor = tensor.to(device)

    def step() -> torch.Tensor:
        dist.all_reduce(tensor)
        return tensor

    return step


def _follow(kind: str, meeting: str, megabytes: str) -> None:
    """The second rank. It takes part in every all-reduce until the first has gone."""
    import torch_npu  # noqa: F401

    step = _join(1, kind, meeting, int(megabytes))
    with contextlib.suppress(RuntimeError):
        while True:
            step()[0].item()


def rows(context: Context) -> Iterator[Row]:
    megabytes = context.pick(cpu=64, cuda=64, quick=1)

    def prepare(device: torch.device) -> Meter:
        meeting = tempfile.TemporaryDirectory()
        code = f"import sys; from {__name__} import _follow; _follow(*sys.argv[1:])"
        partner = subprocess.Popen(
            [sys.executable, "-c", code, device.type, meeting.name, str(megabytes)]
        )
        meter = timed(_join(0, device.type, meeting.name, megabytes), device)

        def leave() -> None:
            partner.kill()
            partner.wait()
            dist.destroy_process_group()
            meeting.cleanup()

        weakref.finalize(meter, leave)
        return meter

    yield Row(
        "distributed/all-reduce",
        f"All-reduce of {megabytes} MB between two ranks",
        Target("ratio", at_most=1.05),
        against_plain(prepare),
    )
