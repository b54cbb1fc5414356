"""`NPUGraph.update`. Every change is prepared before any is made, so it does all or nothing."""

import threading
from collections.abc import Mapping, Sequence

import torch

from anynpu.device import streams
from anynpu.graphs import groups
from anynpu.graphs.dispatch import GraphDispatchMode
from anynpu.graphs.handlers.npugraph_handler import Handler, handler_of
from anynpu.graphs.records import DispatchRecord, UpdateInput, snapshot
from anynpu.native import core

_Batches = dict[Handler, tuple[list[DispatchRecord], list[UpdateInput]]]

# Graphs share their update stream, and a stream can have only one update open.
_lock = threading.RLock()


def update(mode: GraphDispatchMode, update_inputs: Sequence[UpdateInput]) -> None:
    records, stream = mode.graph_dispatch_records, mode.update_stream
    batches = _by_handler(records, _one_for_each(records, update_inputs))
    if batches:
        with _lock, streams.stream(stream):
            before = [(record, record.args, record.kwargs) for record in records]
            try:
                _apply(batches, stream)
            except BaseException:
                for record, args, kwargs in before:
                    record.args, record.kwargs = args, kwargs
                raise
    groups.record_all(mode.gates, stream)


def _one_for_each(
    records: Sequence[DispatchRecord], update_inputs: Sequence[UpdateInput]
) -> list[UpdateInput]:
    if not isinstance(update_inputs, list | tuple) or not all(
        isinstance(each, Mapping) for each in update_inputs
    ):
        raise TypeError(f"NPUGraph.update takes a list of dicts, but got {update_inputs!r}")
    if len(update_inputs) not in (1, len(records)):
        raise RuntimeError(
            f"NPUGraph.update takes one dict for all records or one for each, but got "
            f"{len(update_inputs)} dicts for {len(records)} records."
        )
    copies: list[UpdateInput] = [
        {key: snapshot(value) for key, value in each.items()} for each in update_inputs
    ]
    return copies * len(records) if len(copies) == 1 else copies


def _by_handler(records: Sequence[DispatchRecord], update_inputs: list[UpdateInput]) -> _Batches:
    batches: _Batches = {}
    for record, update_input in zip(records, update_inputs, strict=True):
        handler = handler_of(record.op_cache_entry)
        if handler is None:
            raise RuntimeError(
                f"NPUGraph.update: no handler is registered for {record.op_cache_entry.__name__}. "
                "It has been removed since the capture."
            )
        if update_input:
            batch = batches.setdefault(handler, ([], []))
            batch[0].append(record)
            batch[1].append(update_input)
    return batches


def _apply(batches: _Batches, stream: torch.Stream) -> None:
    writes, replacements = [], []
    # Handlers and operators ran below autograd and autocast in the capture, and so must they here.
    with torch._C._InferenceMode(True), torch._C._DisableAutocast():
        for handler, (records, update_inputs) in batches.items():
            for record, update_input in zip(records, update_inputs, strict=True):
                record.args, record.kwargs = record.args.copy(), record.kwargs.copy()
                for key in update_input:
                    if key in record.kwargs:
                        record.kwargs[key] = update_input[key]
                handler.update_args(record, update_input)
            if write := handler.prepare_update(records, update_inputs):
                writes.append(write)
            else:
                replacements += [_reissued(record, stream) for record in records]
        for write in writes:
            write()
    for replacement in replacements:
        core.install_update(stream, replacement)


def _reissued(record: DispatchRecord, stream: torch.Stream) -> "core.Replacement":
    core.begin_update(stream, record.handle.task_group)
    try:
        record.issue()
    except BaseException:
        core.cancel_update(stream)
        raise
    return core.stage_update(stream)
