"""Making a stream slow, and waiting for one with no synchronize."""

import torch

from anynpu.native import core


def keep_gpu_busy(cycles=400_000_000):
    core.Task(lambda _: torch.cuda._sleep(cycles) or [], device=0).submit([])


def poll(waitable):
    while not waitable.query():
        pass
