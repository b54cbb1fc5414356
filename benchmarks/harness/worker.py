"""A process that holds prepared sides and samples them on request, and the handle to one."""

import gc
import importlib
import multiprocessing
import os
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import machine
from benchmarks.harness.meters import Meter
from benchmarks.harness.rows import Context

_ROOT = Path(__file__).parents[2]


class WorkerError(RuntimeError):
    """A worker raised an exception, or died."""


class Worker:
    """Calls the methods of a `Bench` in a new process. Replies come in the order of requests."""

    def __init__(self, *, plain: bool) -> None:
        environment = {**os.environ, "PYTHONHASHSEED": "0"}
        if plain:
            environment["ANYNPU_ENGINE"] = "off"
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            serve = f"from {__name__} import serve; serve({theirs.fileno()})"
            self._process = subprocess.Popen(
                [sys.executable, "-c", serve],
                cwd=_ROOT,
                env=environment,
                pass_fds=[theirs.fileno()],
            )

    def request(self, method: str, *arguments: object) -> None:
        try:
            self._connection.send((method, arguments))
        except ConnectionError:
            raise self._death() from None

    def reply(self) -> Any:
        try:
            value = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        if isinstance(value, WorkerError):
            raise value
        return value

    def call(self, method: str, *arguments: object) -> Any:
        self.request(method, *arguments)
        return self.reply()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _death(self) -> WorkerError:
        return WorkerError(f"the worker died with status {self._process.wait()}")


class Bench:
    """The worker's end."""

    def __init__(self) -> None:
        self._meters: dict[int, Meter] = {}

    def describe(self) -> dict[str, str | int]:
        return machine.describe()

    def peaks(self) -> dict[str, float]:
        return machine.peaks()

    def prepare(self, workloads: str, context: Context, name: str, index: int) -> list | None:
        rows = importlib.import_module(workloads).rows(context)
        side = next(row for row in rows if row.name == name).sides[index]
        torch.manual_seed(0)
        self._meters[index] = side.prepare(torch.device(context.engine if side.plain else "npu"))
        gc.collect()
        return self._meters[index].output

    def sample(self, index: int) -> float:
        return self._meters[index].sample()

    def release(self) -> None:
        self._meters.clear()
        gc.collect()
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()


def serve(descriptor: int) -> None:
    import torch_npu  # noqa: F401

    bench, connection = Bench(), Connection(descriptor)
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send(getattr(bench, method)(*arguments))
        except Exception as error:
            traceback.print_exc()
            connection.send(WorkerError(f"{type(error).__name__}: {error}"))
