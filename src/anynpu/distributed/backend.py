"""The backend that a process group calls. native/csrc/python/distributed.cpp names its methods."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllreduceOptions, Backend

from anynpu import engines
from anynpu.device import devices
from anynpu.device.dynamo import never_compile_methods
from anynpu.distributed import checks
from anynpu.distributed.contract import Call, Transport
from anynpu.distributed.gloo import Gloo
from anynpu.distributed.nccl import Nccl
from anynpu.distributed.work import Work
from anynpu.native import core

# A process group holds only the C++ part of its backend.
_open: set["ProcessGroupHCCL"] = set()
# With ANYNPU_ENGINE=off there is no core, and the name must still import.
_Base: Any = core.Backend if engines.is_selected() else Backend


class ProcessGroupHCCL(_Base):
    class Options(Backend.Options):
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            super().__init__("hccl", dist.default_pg_timeout)
            self.is_high_priority_stream = is_high_priority_stream
            self.hccl_config: dict[str, Any] = {}  # tunes a card's buffers, and is not read

    def __init__(
        self, store: dist.Store, rank: int, size: int, options: Options | None = None
    ) -> None:
        super().__init__(checks.rank("ProcessGroupHCCL", rank, size), size)
        self._options = options or self.Options()
        self._transport = _connect(store, rank, size, self._options)
        self._batch: list[Call] | None = None
        self._last_queued: torch.Event | None = None
        _open.add(self)

    @property
    def options(self) -> Options:
        return self._options

    @property
    def transport(self) -> str:
        """The library that moves this group's data: "gloo" or "nccl"."""
        return type(self._transport).__name__.lower()

    def get_hccl_comm_name(self, rankid: int, init_comm: bool = True) -> str:
        """A name that all ranks of the group share."""
        return f"group_name_{self._options.group_name}"

    def _set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        self._transport.set_timeout(timeout)

    def _close(self, abort: bool) -> None:
        if self in _open:
            _open.remove(self)
            self._transport.close(abort)

    def _begin_batch(self) -> None:
        self._batch = []

    def _end_batch(self) -> Work | None:
        calls, self._batch = self._batch, None
        return self._start(calls, batched=True) if calls else None

    def _submit(self, *calls: Call) -> Work | None:
        if self._batch is None:
            return self._start(calls, batched=len(calls) > 1)
        self._batch += calls
        return None

    def _start(self, calls: Sequence[Call], *, batched: bool) -> Work:
        if self not in _open:
            raise RuntimeError("This hccl process group has been destroyed")
        device = (calls[0].outputs or calls[0].inputs)[0].device
        for call in calls:
            checks.operands(call, device)
            # No sooner: an error inside a batch leaves it open, and it swallows all later calls.
            if call.peer is not None:
                checks.rank(call.name, call.peer, self.size())
            if "reduce" in call.name and call.options.reduceOp.op == dist.ReduceOp.PREMUL_SUM:
                factor = float(call.options.reduceOp.__getstate__()[1])  # it may be on npu
                call.options.reduceOp = dist._make_nccl_premul_sum(factor)
        # Ranks match collectives by their order, so this one may not overtake one that is queued.
        work = Work(self._transport, calls, self._last_queued, batched=batched)
        self._last_queued = work.turn or self._last_queued
        return work

    def _barrier(self, options: Any) -> Work:
        index = devices.index_of(options.device_ids[0] if options.device_ids else options.device)
        summing = AllreduceOptions()
        summing.timeout, summing.asyncOp = options.timeout, options.asyncOp
        token = torch.zeros(1, dtype=torch.int32, device=torch.device("npu", index))
        return self._start([Call("barrier", [token], [], summing)], batched=False)

    def _broadcast(self, tensors: list[Tensor], options: Any) -> Work | None:
        checks.rank("broadcast", options.rootRank, self.size())
        return self._submit(Call("broadcast", [checks.only("broadcast", tensors)], [], options))

    def _reduce(self, tensors: list[Tensor], options: Any) -> Work | None:
        checks.rank("reduce", options.rootRank, self.size())
        return self._submit(Call("reduce", [checks.only("reduce", tensors)], [], options))

    def _all_reduce(self, tensors: list[Tensor], options: Any) -> Work | None:
        return self._submit(*(Call("all_reduce", [tensor], [], options) for tensor in tensors))

    def _all_gather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any
    ) -> Work | None:
        return self._submit(
            Call("all_gather", *self._shares("all_gather", outputs, inputs), options)
        )

    def _reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any
    ) -> Work | None:
        shares, own = self._shares("reduce_scatter", inputs, outputs)
        return self._submit(Call("reduce_scatter", own, shares, options))

    def _gather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any
    ) -> Work | None:
        shares = self._shares_at_root("gather", outputs, inputs, options.rootRank)
        return self._submit(Call("gather", shares, inputs, options))

    def _scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any
    ) -> Work | None:
        shares = self._shares_at_root("scatter", inputs, outputs, options.rootRank)
        return self._submit(Call("scatter", outputs, shares, options))

    def _all_gather_into_tensor(
        self, outputs: list[Tensor], inputs: list[Tensor], options: Any
    ) -> Work | None:
        calls = []
        for whole, part in zip(outputs, inputs, strict=True):
            checks.elements("all_gather_into_tensor", whole, part, self.size())
            calls.append(Call("all_gather_into_tensor", [whole], [part], options))
        return self._submit(*calls)

    def _reduce_scatter_tensor(
        self, outputs: list[Tensor], inputs: list[Tensor], options: Any
    ) -> Work | None:
        calls = []
        for part, whole in zip(outputs, inputs, strict=True):
            checks.elements("reduce_scatter_tensor", whole, part, self.size())
            calls.append(Call("reduce_scatter_tensor", [part], [whole], options))
        return self._submit(*calls)

    def _all_to_all(self, outputs: list[Tensor], inputs: list[Tensor], options: Any) -> Work | None:
        for tensors in (outputs, inputs):
            checks.one_for_each_rank("all_to_all", tensors, self.size())
        checks.elements("all_to_all", outputs[self.rank()], inputs[self.rank()])
        return self._submit(Call("all_to_all", outputs, inputs, options))

    def _all_to_all_single(
        self, output: Tensor, input: Tensor, received: list[int], sent: list[int], options: Any
    ) -> Work | None:
        received = checks.split_counts("output", output, received, self.size())
        sent = checks.split_counts("input", input, sent, self.size())
        if received[self.rank()] != sent[self.rank()]:
            raise ValueError(
                f"all_to_all_single: rank {self.rank()} sends itself {sent[self.rank()]} "
                f"elements, but has room for {received[self.rank()]}"
            )
        return self._submit(Call("all_to_all_single", [output], [input], options, (received, sent)))

    def _send(self, tensors: list[Tensor], peer: int, tag: int) -> Work | None:
        return self._submit(Call("send", [], [checks.only("send", tensors)], peer=peer, tag=tag))

    def _recv(self, tensors: list[Tensor], peer: int | None, tag: int) -> Work | None:
        return self._submit(Call("recv", [checks.only("recv", tensors)], [], peer=peer, tag=tag))

    def _shares(
        self, name: str, lists: list[list[Tensor]], own: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each rank's share, and this rank's own tensor."""
        shares = checks.only(name, lists)
        checks.one_for_each_rank(name, shares, self.size())
        checks.elements(name, shares[self.rank()], checks.only(name, own))
        return shares, own

    def _shares_at_root(
        self, name: str, lists: list[list[Tensor]], own: list[Tensor], root: int
    ) -> list[Tensor]:
        if checks.rank(name, root, self.size()) != self.rank():
            return []
        shares, _ = self._shares(name, lists, own)
        for share in shares:
            checks.elements(name, share, own[0])
        return shares


never_compile_methods(ProcessGroupHCCL)


def _connect(store: dist.Store, rank: int, size: int, options: Any) -> Transport:
    """All ranks make the same choice, from the GPUs under the devices that each can see."""
    engine = engines.current()
    keys = [f"gpus/{each}" for each in range(size)]
    store.set(keys[rank], json.dumps(engine.gpus()))
    store.wait(keys, options._timeout)
    if each_has_a_gpu([json.loads(store.get(key)) for key in keys]):
        return Nccl.connect(store, rank, size, options)
    return Gloo(store, rank, size, options._timeout)


def each_has_a_gpu(gpus_by_rank: Sequence[Sequence[str]]) -> bool:
    """Whether ranks that select different devices are on different GPUs, as NCCL needs."""
    if len(gpus_by_rank) == 1:
        return bool(gpus_by_rank[0])
    choices = [set(gpus) for gpus in gpus_by_rank]
    return all(
        len(own) == len(gpus) and sum(other <= own for other in choices) <= len(own)
        for own, gpus in zip(choices, gpus_by_rank, strict=True)
    )
