"""Shows the watcher when the host learns that collectives are over, without a task."""

import contextlib
from collections.abc import Iterator

from anynpu.device import devices
from anynpu.device.dynamo import never_compile
from anynpu.distributed.work import Work
from anynpu.strict.watcher import Watcher


@contextlib.contextmanager
def shown_to(watcher: Watcher) -> Iterator[None]:
    original = Work.is_completed

    def is_completed(work: Work) -> bool:
        if is_over := original(work):
            watcher.collectives_finished(work.result()[0].device.index)
        return is_over

    never_compile(is_completed)
    with contextlib.ExitStack() as undo:
        setattr(Work, "is_completed", is_completed)  # noqa: B010
        undo.callback(setattr, Work, "is_completed", original)
        devices.after_synchronize.append(watcher.collectives_finished)
        undo.callback(devices.after_synchronize.remove, watcher.collectives_finished)
        yield
