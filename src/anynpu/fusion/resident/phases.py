"""Puts each job in the earliest phase that it can have, and gives its operands their places."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from anynpu.fusion.resident import form
from anynpu.fusion.resident.staging import Job
from anynpu.fusion.resident.storing import Memories
from anynpu.fusion.views import View

_LINE = 128  # bytes


def arrange(jobs: list[Job], memories: Memories) -> list[list[Job]]:
    """With the prologues as jobs of their own."""
    phases: list[list[Job]] = []
    words: list[int] = []
    uses: defaultdict[tuple[Hashable, bool], dict[View, int]] = defaultdict(dict)

    def after(views: Iterable[View], were_written: bool) -> Iterable[int]:
        for view in views:
            earlier = uses[memories.key(view), were_written]
            yield from (phase + 1 for other, phase in earlier.items() if other.overlaps(view))

    for job in jobs:
        phase = max([0, *after(job.reads + job.writes, True), *after(job.writes, False)])
        needed = sum(1 + len(each.operands) for each in (job, job.prologue) if each)
        while phase < len(phases) and words[phase] + needed > form.MOST_WORDS:
            phase += 1
        if phase == len(phases):
            phases.append([])
            words.append(0)
        phases[phase].append(job)
        words[phase] += needed
        for views, are_written in ((job.reads, False), (job.writes, True)):
            for view in views:
                own = uses[memories.key(view), are_written]
                own[view] = max(own.get(view, 0), phase)
    return list(map(_ordered, phases))


def _ordered(jobs: list[Job]) -> list[Job]:
    """Products come last, and those of the same rows share their prologue."""
    ordered = [each for each in jobs if not isinstance(each.stage, form.Product)]
    by_prologue: defaultdict[Job | None, list[Job]] = defaultdict(list)
    total = sum(map(_weight_bytes, jobs))
    for job in jobs:
        if isinstance(job.stage, form.Product):
            stage = replace(job.stage, fraction=_weight_bytes(job) / total)
            by_prologue[job.prologue].append(replace(job, stage=stage))
    for prologue, products in by_prologue.items():
        ordered += [prologue, *products] if prologue else products
    return ordered


def _weight_bytes(job: Job) -> int:
    return sum(each.numel * each.dtype.itemsize for each in job.weights)


def node_of(
    phases: list[list[Job]], is_seen: Callable[[View], bool]
) -> tuple[form.Resident, list[View], list[View]]:
    """Also the views that it reads, and those that it writes. The rest lie in its workspace."""
    jobs = [job for phase in phases for job in phase]
    writes = dict.fromkeys(view for job in jobs for view in job.writes if is_seen(view))
    used = (view for job in jobs for view in job.operands + job.weights)
    reads = dict.fromkeys(view for view in used if is_seen(view) and view not in writes)
    tensors = {view: position for position, view in enumerate([*reads, *writes])}
    offsets, workspace = _workspace(phases, lambda view: view not in tensors)
    stages: dict[form.Stage, int] = {}

    def place(view: View) -> form.Place:
        offset = 0 if view in tensors else offsets[view.transient] + view.start
        return form.Place(tensors.get(view), offset, view.end - view.start)

    def step(job: Job) -> form.Step:
        places = (tuple(map(place, each)) for each in (job.operands, job.weights))
        return form.Step(stages.setdefault(job.stage, len(stages)), *places)

    steps = tuple(tuple(map(step, phase)) for phase in phases)
    node = form.Resident(tuple(stages), steps, workspace, len(reads), len(writes))
    return node, list(reads), list(writes)


def _workspace(
    phases: list[list[Job]], is_inside: Callable[[View], bool]
) -> tuple[dict[int, int], int]:
    """Memory is used again from the phase after its last use, so that it stays in the L2 cache."""
    sizes: defaultdict[int, int] = defaultdict(int)
    lives: dict[int, range] = {}
    for number, phase in enumerate(phases):
        for view in filter(is_inside, (view for job in phase for view in job.operands)):
            sizes[view.transient] = max(sizes[view.transient], -(-view.end // _LINE) * _LINE)
            lives[view.transient] = range(lives.get(view.transient, [number])[0], number + 1)
    offsets, total = {}, 0
    free_from: defaultdict[int, dict[int, int]] = defaultdict(dict)  # by size and offset
    for transient, life in lives.items():
        blocks = free_from[sizes[transient]]
        offset = next((each for each, phase in blocks.items() if phase <= life.start), total)
        total = max(total, offset + sizes[transient])
        offsets[transient], blocks[offset] = offset, life.stop
    return offsets, total
