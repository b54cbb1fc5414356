"""A kernel's time on the GPU, without the host's time to launch it.

Most groups' kernels are quicker than their launch from Python, so events around a launch would time
the host. Here the GPU sleeps until every launch is queued.
"""

import itertools
from collections.abc import Callable

import torch

_ROUNDS = 3
# Events add microseconds of their own, so a round is a batch of launches.
_MICROSECONDS_IN_A_ROUND = 60
_MOST_LAUNCHES_IN_A_ROUND = 6
# A kernel that takes longer needs no more rounds.
_LONG_MICROSECONDS = 500
_CYCLES_TO_QUEUE_A_LAUNCH = 40_000
# Multiples of that sleep. The last counts anyway: with CUDA_LAUNCH_BLOCKING no sleep is enough.
_PATIENCE = (1, 3, 9)


def microseconds(launch: Callable[[], None]) -> float:
    """The least of a few rounds. The L2 cache is warm, as it is after the kernel's producer."""
    launch()  # loads it
    once = _least(launch, rounds=2, launches=1)
    if once > _LONG_MICROSECONDS:
        return once
    launches = min(1 + int(_MICROSECONDS_IN_A_ROUND / max(once, 1)), _MOST_LAUNCHES_IN_A_ROUND)
    return _least(launch, _ROUNDS, launches)


def _least(launch: Callable[[], None], rounds: int, launches: int) -> float:
    first, *ends = events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for patience in _PATIENCE:
        torch.cuda._sleep(patience * _CYCLES_TO_QUEUE_A_LAUNCH * (rounds * (launches + 1) + 2))
        first.record()
        for end in ends:
            for _ in range(launches):
                launch()
            end.record()
        was_ahead = not first.query()
        ends[-1].synchronize()
        if was_ahead:
            break
    return 1000 * min(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / launches
