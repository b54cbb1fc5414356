"""A training job as a user would write it. The launchers' tests start it."""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import torch_npu  # noqa: F401


def train():
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(timeout=timedelta(seconds=120))
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).npu())
    model(torch.full([1], rank + 1.0).npu()).backward()
    unmatched = dist.irecv(torch.empty(1).npu(), 1 - rank)  # noqa: F841, it must not delay the exit
    dist.barrier()
    show(model.module.weight.grad)


def accelerated():
    from accelerate import Accelerator, DistributedType

    accelerator = Accelerator()
    assert accelerator.distributed_type == DistributedType.MULTI_NPU
    assert dist.get_backend() == "hccl" and accelerator.device.index == dist.get_rank()
    batches = torch.utils.data.DataLoader(torch.tensor([1.0, 2.0]))
    model, batches = accelerator.prepare(torch.nn.Linear(1, 1), batches)
    (batch,) = batches
    accelerator.backward(model(batch))
    assert accelerator.gather(batch).tolist() == [1, 2]
    show(model.module.weight.grad)
    accelerator.end_training()


def show(value):
    """In one write, since ranks may share their output."""
    who = f"rank {dist.get_rank()} of {dist.get_world_size()}"
    sys.stdout.write(f"{who}: {value.item()} on {value.device.type}\n")


def fail(meeting):
    """Rank 0 raises with work under way, which rank 1 never joins."""
    rank = int(os.environ["RANK"])
    dist.init_process_group("hccl", f"file://{meeting}", rank=rank, world_size=2)
    other, x = dist.new_group(), torch.ones(4).npu()
    if rank == 0:
        dist.all_reduce(x, group=other, async_op=True)
        raise KeyError("a slip")
    dist.barrier()


def outlive(meeting):
    """Rank 1 falls silent in one group, and then dies."""
    rank = int(os.environ["RANK"])
    dist.init_process_group("hccl", f"file://{meeting}", rank=rank, world_size=2)
    names = ("silent", "aborted", "blocking", "async", "future", "recv", "ddp")
    groups = {name: dist.new_group() for name in names}
    groups["silent"].set_timeout(timedelta(seconds=1))
    x = torch.ones(4).npu()
    model = torch.nn.Linear(4, 1).npu()
    model = torch.nn.parallel.DistributedDataParallel(model, process_group=groups["ddp"])
    if rank == 1:
        dist.barrier()
        os._exit(9)

    def report(name, call):
        start = time.monotonic()
        try:
            call(groups.get(name))
        except RuntimeError as error:
            print(name, f"{time.monotonic() - start:.0f}", repr(str(error)), flush=True)

    def start(group):
        return dist.all_reduce(x, group=group, async_op=True)

    report("silent", lambda group: dist.all_reduce(x, group=group))
    waiting = start(groups["aborted"])
    report("impatient", lambda _: waiting.wait(timedelta(milliseconds=50)))
    groups["aborted"].abort()
    report("aborted", lambda _: waiting.wait())
    dist.barrier()
    report("blocking", lambda group: dist.all_reduce(x, group=group))
    report("async", lambda group: start(group).wait())
    report("future", lambda group: start(group).get_future().wait())
    report("recv", lambda group: dist.recv(x, 1, group))
    report("ddp", lambda _: model(x).backward())
    report("barrier", lambda _: dist.barrier())
    print("usable", torch.ones(2).npu().sum().item())
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
