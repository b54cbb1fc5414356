"""The background threads behind host callbacks."""

import queue
import sys
import threading
import traceback
from collections.abc import Callable

from anynpu import settings

Job = Callable[[], object]


class Outstanding:
    """Counts work that has begun and not ended."""

    def __init__(self) -> None:
        self._count = 0
        self._ended = threading.Condition()

    def begin(self) -> None:
        with self._ended:
            self._count += 1

    def end(self) -> None:
        with self._ended:
            self._count -= 1
            self._ended.notify_all()

    def wait(self) -> None:
        """Waits until none is left, or none has ended for the stall timeout."""
        with self._ended:
            while self._count and self._ended.wait(settings.read().stall_timeout):
                pass


class Worker:
    """Runs jobs in order on one thread.

    An executor refuses jobs once the main thread has ended, when a replay may have many callbacks
    to go. So this is a daemon, and its owner waits for `outstanding` at exit.
    """

    def __init__(self, name: str, outstanding: Outstanding) -> None:
        self._name = name
        self._outstanding = outstanding
        # A pending callback may interrupt the main thread anywhere, and launch another.
        self._lock = threading.RLock()
        self._jobs: queue.SimpleQueue[Job | None] | None = None

    def start(self) -> None:
        if self._jobs is None:
            with self._lock:
                self._served_queue()

    def submit(self, job: Job) -> None:
        with self._lock:
            jobs = self._served_queue()
            self._outstanding.begin()
            jobs.put(job)

    def stop(self) -> None:
        """The thread ends after the jobs that it has. A later job starts another."""
        with self._lock:
            if self._jobs is not None:
                self._jobs.put(None)
                self._jobs = None

    def is_current_thread(self) -> bool:
        return threading.current_thread().name == self._name

    def _served_queue(self) -> queue.SimpleQueue[Job | None]:
        if self._jobs is None:
            jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
            threading.Thread(None, self._serve, self._name, (jobs,), daemon=True).start()
            self._jobs = jobs
        return self._jobs

    def _serve(self, jobs: queue.SimpleQueue[Job | None]) -> None:
        while job := jobs.get():
            call_and_report(job)
            del job  # it owns the user's arguments
            self._outstanding.end()


def call_and_report(job: Job) -> None:
    """What `job` raises is reported as if it had ended the thread, which goes on."""
    try:
        job()
    except BaseException:
        failure = threading.ExceptHookArgs((*sys.exc_info(), threading.current_thread()))
        try:
            threading.excepthook(failure)
        except Exception:
            traceback.print_exc()
