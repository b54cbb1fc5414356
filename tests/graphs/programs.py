"""Seeded random programs for graphs. A program is Python source, so it is its own listing.

A program has stages, each of which becomes one graph, all in one pool. A stage is a function of
`run` (see runners.py), of three tensors that outlive the program, and of what the stage before it
carried over. Every program is free of races, so each way of running it must give the same bits.
"""

import random
from dataclasses import dataclass, field

SIZE = 8
STATE = ("a", "b", "c")
ROUNDS = 3

# Each letter in braces is an operand with the shape of the result.
RESULTS = (
    "{x} + {y}",
    "{x} * 0.5",
    "({x} * {y}).tanh()",
    "{x}.sin()",
    "{x}.clone()",
    "{x}.cumsum(0)",
    "{x}.softmax(1)",
    "{x}.flip(1)",
    "{x}.sort(1).values",
    "{x}.double().cos().float()",
    "{x} - {y}.mean(0, keepdim=True)",
    "({x} @ {y}.t() @ {z}).tanh()",
    "torch.where({x} > 0, {y}, {z})",
    "torch.rand_like({x})",
    "torch.dropout({x}, 0.5, True)",
    "{x} + torch.randn({x}.shape, device='npu', generator=run.generator)",
)
WRITES = (
    "{out}.add_({x})",
    "{out}.mul_(-0.5)",
    "{out}.copy_({x})",
    "{out}.fill_(3)",
    "{out}.masked_fill_({x} > 0, 1)",
    "{out}.uniform_()",
    "{out}.normal_(generator=run.generator)",
    "torch.sub({x}, {y}, out={out})",
    "torch.tanh({x}, out={out})",
    "torch.clamp({x}, -1, 1, out={out})",
    "torch._foreach_add_([{out}], [{x}])",
)
# An update replaces the number `k`, and `extra`, a tensor that is filled with it.
GROUPS = (
    "torch.add(x, extra, alpha=k, out=out)",
    "torch.mul(x, k, out=out).sub_(extra)",
    "out.copy_(x.roll([k, 1], [0, 1]))",
    "out.uniform_(0, k).add_(x)",
)


@dataclass(frozen=True)
class Replay:
    stage: int
    # The new `k` of each group. None opens its gate and leaves it as it was.
    updates: tuple[int | None, ...]
    # How many of the updates come before the replay.
    early: int


@dataclass(frozen=True)
class Program:
    seed: int
    stages: tuple[str, ...]
    replays: tuple[Replay, ...]

    def functions(self, **names):
        """The stages, with `names` as their globals."""
        exec(compile(str(self), f"<program {self.seed}>", "exec"), names)
        return [names[f"stage{number}"] for number in range(len(self.stages))]

    def __str__(self):
        replays = (f"# {number}: {replay}" for number, replay in enumerate(self.replays))
        return "\n".join([f"# generate({self.seed})", *self.stages, *replays])


def generate(seed):
    rng = random.Random(seed)
    state = [Variable(name, (SIZE, SIZE), Memory(None)) for name in STATE]
    stages, carried = [], []
    for number in range(rng.randint(1, 3)):
        stages.append(Stage(rng, number, state, carried))
        carried = stages[-1].carried
    replays = []
    for number, stage in [*enumerate(stages)] * ROUNDS:
        updates = tuple(rng.choice([None, 2, 3, 4, 5]) for _ in range(stage.groups))
        replays.append(Replay(number, updates, rng.randint(0, stage.groups)))
    return Program(seed, tuple(stage.source for stage in stages), tuple(replays))


@dataclass(eq=False)
class Memory:
    # The stream that allocated it, if the program did.
    home: str | None


@dataclass(frozen=True)
class Variable:
    name: str  # or the expression of a view
    shape: tuple[int, int]
    memory: Memory
    is_expanded: bool = False


@dataclass
class Uses:
    """What a stream has done since the other one last waited for it."""

    reads: set[Memory] = field(default_factory=set)
    writes: set[Memory] = field(default_factory=set)


class Stage:
    """Writes one function. It picks operands freely, and adds a wait wherever they would race."""

    def __init__(self, rng, number, state, given):
        self._rng, self._prefix, self._state = rng, "uvw"[number], state
        self._live = list(given)
        self._lines = []
        self._stream, self._has_forked = "main", False
        self._unseen = {"main": Uses(), "side": Uses()}
        self.groups = 0

        weights = {
            self._compute: 8,
            self._write: 6,
            self._view: 3,
            self._free: 4,
            self._switch_stream: 3,
            self._group: 2,
            self._callback: 1,
        }
        for add in rng.choices(list(weights), list(weights.values()), k=rng.randint(1, 20)):
            add()
        if self._has_forked:
            self._lines.append("main.wait_stream(side)")

        self.carried = [each for each in self._live if rng.random() < 0.4]
        self._lines.append(f"return [{_names(self._live)}], [{_names(self.carried)}]")
        heading = f"def stage{number}(run, main, side, {_names(state + given)}):"
        self.source = "\n    ".join([heading, *self._lines]) + "\n"

    def _compute(self):
        shape = self._shape()
        expression, reads = self._fill(self._rng.choice(RESULTS), shape)
        self._define(expression, shape, reads)

    def _write(self):
        out = self._target()
        statement, reads = self._fill(self._rng.choice(WRITES), out.shape, out)
        self._emit(statement, reads, [out])

    def _view(self):
        view = self._operand(self._shape())
        name = self._new_name()
        self._lines.append(f"{name} = {view.name}")
        self._live.append(Variable(name, view.shape, view.memory, view.is_expanded))

    def _free(self):
        if not self._live:
            return
        variable = self._live.pop(self._rng.randrange(len(self._live)))
        if home := variable.memory.home:
            guest = _other(home)
            if variable.memory in self._unseen[guest].reads | self._unseen[guest].writes:
                if self._rng.random() < 0.5:
                    self._wait(home)
                else:
                    self._lines.append(f"{variable.name}.record_stream({guest})")
        self._lines.append(f"del {variable.name}")

    def _switch_stream(self):
        self._stream = _other(self._stream)
        if not self._has_forked:
            self._wait("side")
            self._has_forked = True

    def _group(self):
        out = self._target()
        x = self._operand(out.shape, apart_from=out)
        body = self._rng.choice(GROUPS)
        self._emit(f"run.group(lambda k, extra, x, out: {body}, {x.name}, {out.name})", [x], [out])
        self.groups += 1

    def _callback(self):
        x = self._operand(self._shape())
        if self._rng.random() < 0.5:
            self._define(f"run.edit_on_host({x.name})", x.shape, [x])
        else:
            self._emit(f"run.log({x.name})", [x], [])

    def _shape(self):
        return self._rng.randint(1, SIZE), self._rng.randint(1, SIZE)

    def _new_name(self):
        return f"{self._prefix}{len(self._lines)}"

    def _pick(self, candidates):
        """Later variables are likelier, so that results build on each other."""
        return self._rng.choices(candidates, range(1, len(candidates) + 1))[0]

    def _target(self):
        whole = self._pick([each for each in self._state + self._live if not each.is_expanded])
        return self._part(whole, tuple(self._rng.randint(1, size) for size in whole.shape))

    def _operand(self, shape, apart_from=None):
        candidates = []
        for each in self._state + self._live:
            if not apart_from or each.memory is not apart_from.memory:
                turned = Variable(
                    f"{each.name}.t()", each.shape[::-1], each.memory, each.is_expanded
                )
                candidates += [v for v in (turned, each) if v.shape[1] >= shape[1]]
        whole = self._pick(candidates)
        if whole.shape[0] >= shape[0]:
            return self._part(whole, shape)
        row = self._part(whole, (1, shape[1]))
        return Variable(f"{row.name}.expand{shape}", shape, row.memory, is_expanded=True)

    def _part(self, whole, shape):
        slices = []
        for size, limit in zip(shape, whole.shape, strict=True):
            step = self._rng.choice([1, 2]) if 1 < size <= (limit + 1) // 2 else 1
            span = (size - 1) * step + 1
            start = self._rng.randint(0, limit - span)
            slices.append(f"{start}:{start + span}" + ":2" * (step == 2))
        name = whole.name if shape == whole.shape else f"{whole.name}[{', '.join(slices)}]"
        return Variable(name, shape, whole.memory, whole.is_expanded)

    def _fill(self, template, shape, out=None):
        reads = {key: self._operand(shape, out) for key in "xyz" if f"{{{key}}}" in template}
        names = {key: operand.name for key, operand in reads.items()}
        return template.format(**names, out=out and out.name), reads.values()

    def _define(self, expression, shape, reads):
        result = Variable(self._new_name(), shape, Memory(self._stream))
        self._emit(f"{result.name} = {expression}", reads, [result])
        self._live.append(result)

    def _emit(self, statement, reads, writes):
        reads, writes = ({each.memory for each in used} for used in (reads, writes))
        theirs, ours = self._unseen[_other(self._stream)], self._unseen[self._stream]
        if (reads | writes) & theirs.writes or writes & theirs.reads:
            self._wait(self._stream)
        ours.reads |= reads
        ours.writes |= writes
        self._lines.append("with npu.stream(side): " * (self._stream == "side") + statement)

    def _wait(self, waiter):
        other = _other(waiter)
        ways = [f"{waiter}.wait_stream({other})", f"{other}.record_event().wait({waiter})"]
        if self._has_forked:  # an ExternalEvent brings no stream into a capture
            ways.append(f"run.signal({other}, {waiter})")
        self._lines.append(self._rng.choice(ways))
        self._unseen[other] = Uses()


def _other(stream):
    return "side" if stream == "main" else "main"


def _names(variables):
    return ", ".join(variable.name for variable in variables)
