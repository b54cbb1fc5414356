"""Measures rows in two long-lived processes, one with npu and one without, a round at a time."""

import importlib
from typing import Self

import torch

from benchmarks.harness import results
from benchmarks.harness.rows import Context, Row
from benchmarks.harness.worker import Worker, WorkerError


class Runner:
    """`workloads` names a module whose `rows(context)` yields every row."""

    def __init__(self, workloads: str, *, quick: bool) -> None:
        self._workloads = workloads
        self._workers = {plain: Worker(plain=plain) for plain in (False, True)}
        self.machine = self._workers[False].call("describe")
        if self.machine["engine"] == "off":
            self.close()
            raise WorkerError("there is no npu to measure, because ANYNPU_ENGINE=off")
        self.context = Context(self.machine["engine"], quick, self._workers[False].call("peaks"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()

    def rows(self) -> list[Row]:
        return list(importlib.import_module(self._workloads).rows(self.context))

    def measure(self, row: Row) -> dict:
        """The row's result. A row that fails says why, and the next one gets new processes."""
        try:
            return results.summarise(row, self._samples(row), self.context.peaks)
        except WorkerError as error:
            self.close()
            return results.failure(row, str(error))

    def _samples(self, row: Row) -> list[list[float]]:
        samples: list[list[float]] = [[] for _ in row.sides]
        order = list(range(len(row.sides)))
        for number in range(min(row.rounds, 2) if self.context.quick else row.rounds):
            if row.fresh_processes:
                self.close()
            if row.fresh_processes or number == 0:
                workers = self._prepare(row)
            for index in order:
                samples[index].append(workers[index].call("sample", index))
            order.reverse()  # so that a drift in the machine's speed favours no side
        for worker in self._workers.values():
            worker.call("release")
        return samples

    def _prepare(self, row: Row) -> list[Worker]:
        """Returns each side's worker. Both processes prepare at once, since compiling is slow."""
        for plain in {side.plain for side in row.sides} - self._workers.keys():
            self._workers[plain] = Worker(plain=plain)
        workers = [self._workers[side.plain] for side in row.sides]
        for index, worker in enumerate(workers):
            worker.request("prepare", self._workloads, self.context, row.name, index)
        _check_outputs(row, [worker.reply() for worker in workers])
        return workers


def _check_outputs(row: Row, outputs: list[list[float] | None]) -> None:
    ours = outputs[0]
    for peer, theirs in zip(row.sides[1:], outputs[1:], strict=True):
        if ours is None or theirs is None:
            continue
        actual, expected = torch.tensor([ours, theirs], dtype=torch.float64)
        error = float((actual - expected).norm() / expected.norm())
        if not error <= row.tolerance:  # NaN fails too
            raise WorkerError(
                f"the output differs from {peer.label}'s by {error:.2g}, "
                f"and {row.tolerance:.2g} is allowed"
            )
