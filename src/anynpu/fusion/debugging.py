"""Replays one kernel at a time, so that a fault is raised by the kernel that made it."""

import functools
import logging
import sys

import torch

from anynpu.device import streams
from anynpu.native import core

log = logging.getLogger(__name__)


class Stepper:
    def __init__(self, traces: bool) -> None:
        self._traces = traces
        self._running: str | None = None
        self._finished: str | None = None

    def before(self, stream: torch.Stream, kernel: str) -> None:
        if self._traces:
            core.launch_host_step(stream, functools.partial(self._start, kernel), "trace")

    def after(self, stream: torch.Stream) -> None:
        core.launch_host_step(stream, self._finish, "synchronize")

    def report_fault(self) -> None:
        if self._running:
            print(
                f"anynpu: a replay failed in {self._running}\n"
                f"The last to finish was {self._finished or 'nothing'}",
                file=sys.stderr,
            )
        self._running = self._finished = None

    def _start(self, kernel: str) -> None:
        self._running = kernel
        log.debug("Starting %s", kernel)

    def _finish(self) -> None:
        core.wait_for_engine(streams.current_stream())
        if self._running:
            log.debug("Finished %s", self._running)
        self._running, self._finished = None, self._running
