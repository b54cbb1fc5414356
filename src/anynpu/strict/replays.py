"""Shows the watcher what graphs and external events do, which the core does not submit as tasks."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from anynpu.device.streams import own_or_current
from anynpu.graphs import capture, groups
from anynpu.native import core
from anynpu.strict.views import StreamKey
from anynpu.strict.watcher import Uses, Watcher


@contextlib.contextmanager
def shown_to(watcher: Watcher) -> Iterator[None]:
    # None for a graph with gates or groups: what it touches, and when, is settled after its replay.
    uses_of: weakref.WeakKeyDictionary[Any, Uses | None] = weakref.WeakKeyDictionary()

    def begun(*_: Any, **__: Any) -> None:
        watcher.thread.captured = {}

    def ended(graph: Any) -> None:
        uses_of[graph], watcher.thread.captured = watcher.thread.captured, None

    def made_updatable(*_: Any) -> None:
        watcher.thread.captured = None

    def replaying(graph: Any) -> None:
        stream = _key(None)
        if (uses := uses_of.get(graph)) is not None:
            watcher.replayed(stream, uses)
        else:
            watcher.flag_awaited(stream)
            watcher.flag_recorded(stream)

    def flagging(tell: Callable[[StreamKey], None]) -> Callable[..., None]:
        def flag(_: Any, stream: torch.Stream | None = None) -> None:
            made_updatable()
            tell(_key(stream))

        return flag

    with contextlib.ExitStack() as patches:
        for owner, name, hook in [
            (capture._NPUGraph, "capture_begin", begun),
            (capture._NPUGraph, "capture_end", ended),
            (capture._NPUGraph, "replay", replaying),
            (core, "begin_group", made_updatable),
            (groups.ExternalEvent, "record", flagging(watcher.flag_recorded)),
            (groups.ExternalEvent, "wait", flagging(watcher.flag_awaited)),
            (groups, "record_all", flagging(watcher.flag_recorded)),
        ]:
            original = getattr(owner, name)
            patches.callback(setattr, owner, name, original)
            setattr(owner, name, _after(hook, original))
        yield


def _after(hook: Callable[..., None], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return original(*args, **kwargs)

    return hooked


def _key(stream: torch.Stream | None) -> StreamKey:
    own = own_or_current(stream, "ExternalEvent")
    return own.device_index, own.stream_id
