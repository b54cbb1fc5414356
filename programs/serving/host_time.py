"""Samples the main thread's Python stack, to tell whose code the host spends its time in."""

import contextlib
import signal
import time
from collections import Counter
from collections.abc import Iterator
from types import FrameType

PERIOD = 0.001
_OURS = ("anynpu", "torch_npu", "torchair", "npugraph_ex")
_THEIRS = ("vllm", "vllm_ascend")
_OUR_OPERATORS = ("npu", "atb", "_C_ascend")
# A replay's kernels are run by the first two. vllm computes the logits outside the graph.
_KERNELS = ("_NPUGraph.replay", "ExternalEvent.record", "compute_logits", "synchronize")


@contextlib.contextmanager
def sampling() -> Iterator[Counter[str]]:
    """Counts periods as "kernels", "ours" or "theirs"."""
    counts: Counter[str] = Counter()

    def sample(_: int, frame: FrameType | None) -> None:
        # A handler waits for a native call to return, and then stands for all of its periods.
        periods = int((time.monotonic() - start) / PERIOD) - counts.total()
        counts[_owner(frame)] += periods

    before = signal.signal(signal.SIGALRM, sample)
    start = time.monotonic()
    signal.setitimer(signal.ITIMER_REAL, PERIOD, PERIOD)
    try:
        yield counts
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _owner(frame: FrameType | None) -> str:
    """The time of PyTorch and of other libraries goes to whoever called them."""
    owner = None
    while frame:
        if frame.f_code.co_qualname.endswith(_KERNELS):
            return "kernels"
        owner, frame = owner or _author(frame), frame.f_back
    return owner or "theirs"


def _author(frame: FrameType) -> str | None:
    module = frame.f_globals.get("__name__", "")
    if module == "torch._ops":  # an operator of ours may have no Python of its own
        operator = str(frame.f_locals.get("self"))
        return "ours" if operator.partition(".")[0] in _OUR_OPERATORS else None
    package = module.partition(".")[0]
    return "ours" if package in _OURS else "theirs" if package in _THEIRS else None
