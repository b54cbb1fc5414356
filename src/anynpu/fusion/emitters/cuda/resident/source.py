"""Writes a resident kernel: the headers beside this file, a function for each stage, and a loop."""

import math
import textwrap
from pathlib import Path

import torch

from anynpu.engines.cuda import nvrtc
from anynpu.engines.cuda.nvrtc import TYPES
from anynpu.fusion.emitters.cuda.resident import geometry
from anynpu.fusion.emitters.cuda.resident.bodies import Writer, spell_float
from anynpu.fusion.emitters.cuda.resident.geometry import THREADS, TILE, WARPS, Geometry
from anynpu.fusion.resident import form
from anynpu.fusion.resident.form import Axis, Index
from anynpu.ops.attention.decode.forms import WARP_SOURCE
from anynpu.ops.attention.description import BAD_BLOCK, BAD_LENGTH

NAME = "resident"
_HEADERS = [
    WARP_SOURCE,
    *(Path(__file__).with_name(each) for each in ("blocks.cuh", "products.cuh", "attention.cuh")),
]
_KERNEL = """\
static_assert(sizeof(Shared) <= {shared_memory});

INLINE void run_steps(Block& block) {{
  for (const u64* operands = block.shared.record; const u64 step = *operands++;) {{
    const u32 rank = (blockIdx.x + BLOCKS - u32(step >> 32)) % BLOCKS;
    switch (u32(step)) {{
      {cases}
    }}
  }}
}}

extern "C" __global__ void __launch_bounds__({threads}, 1)
    {name}(const __grid_constant__ Arguments arguments) {{
  run_phases(arguments);
}}
"""


def messages_of(node: form.Resident) -> list[str]:
    """Of the faults that it can report. The kernel has only their numbers."""
    found = [BAD_BLOCK, BAD_LENGTH]
    for stage in node.stages:
        if not isinstance(stage, form.Attention):
            body = stage.epilogue if isinstance(stage, form.Product) else stage.body
            found += (each.message for each in body.values if isinstance(each, form.Checked))
    return list(dict.fromkeys(found))


def write(layout: Geometry, primitives: Path = nvrtc.PRIMITIVES) -> str:
    return _Source(layout).text(primitives)


class _Source:
    def __init__(self, layout: Geometry) -> None:
        self._layout, self._messages = layout, messages_of(layout.node)

    def text(self, primitives: Path) -> str:
        layout, node = self._layout, self._layout.node
        constants = {
            "BLOCKS": layout.blocks,
            "WARPS": WARPS,
            "COPIERS": geometry.COPIERS,
            "SLOTS": layout.slots,
            "CHUNK": layout.chunk,
            "SCRATCH": layout.scratch,
            "STAGED": layout.staged,
            "WORDS": layout.words,
            "FAULTS": len(self._messages),
            "LOADS_MANY_ROWS": int(layout.has_many_rows),
        }
        counts = {step.stage: len(step.operands) for phase in node.phases for step in phase}
        cases = (
            f"case {at + 1}: stage{at}(block, rank, operands), operands += {count}; break;"
            for at, count in sorted(counts.items())
        )
        return "\n".join(
            [
                nvrtc.joined(constants, _HEADERS, primitives),
                *(self._function(at, stage) for at, stage in enumerate(node.stages)),
                _KERNEL.format(
                    threads=geometry.ALL_THREADS,
                    shared_memory=layout.shared_memory,
                    name=NAME,
                    cases="\n      ".join(cases),
                ),
            ]
        )

    def _fault(self, message: str) -> str:
        return f"block.arguments.faults[{self._messages.index(message)}]"

    def _function(self, number: int, stage: form.Stage) -> str:
        before = ""
        match stage:
            case form.Map():
                lines = self._map(stage)
            case form.Prologue():
                lines = self._prologue(stage)
            case form.Product():
                lines = self._product(stage)
            case form.Attention():
                before, lines = _shape(f"Shape{number}", stage), self._attention(number, stage)
        heading = f"INLINE void stage{number}(Block& block, u32 rank, const u64* operands)"
        return before + "\n".join(_block(heading, lines)) + "\n"

    def _team(
        self, stage: form.Map | form.Prologue, pitch: int = 0
    ) -> tuple[Writer, list[str], list[str]]:
        """Also the lines that come before a unit, and those that begin one."""
        body, team = stage.body, geometry.team_of(stage)
        writer = Writer(body, team.turns, self._fault, pitch=pitch)
        own = f"using Own = Team<{team.size}, {body.rows}, {body.columns // body.width}>;"
        spots = f"Spot at[{team.turns}]; EACH(r, {team.turns}) at[r] = Own::spot(unit, r);"
        return writer, [own, *writer.pointers()], [spots, *writer.loads()]

    def _map(self, stage: form.Map) -> list[str]:
        writer, before, start = self._team(stage)
        loop = "for (u32 unit = rank; unit < Own::UNITS; unit += BLOCKS)"
        return [*before, *_block(loop, start + _store(writer, stage.body, stage.store))]

    def _prologue(self, stage: form.Prologue) -> list[str]:
        body, size = stage.body, stage.dtype.itemsize
        pitch = geometry.staged_pitch(body.columns * size)
        writer, before, start = self._team(stage, pitch)
        factors = {
            form.Coordinate(Axis.ROW): pitch // size,
            form.Coordinate(Axis.VECTOR): body.width,
            form.Coordinate(Axis.ELEMENT): 1,
        }
        terms = [
            (at, factors[x]) for at, x in enumerate(body.values) if isinstance(x, form.Coordinate)
        ]
        return [
            *before,
            f"auto* staged = reinterpret_cast<{TYPES[stage.dtype]}*>(block.shared.scratch);",
            "constexpr u32 unit = 0;",
            *start,
            "block.sync();  // what was in the scratch memory has been read",
            *writer.store("staged", form.Operand(stage.dtype, True), Index(0, tuple(terms)), None),
            *([] if stage.statistic is None else writer.store_statistic(stage.statistic)),
            "block.sync();",
        ]

    def _product(self, stage: form.Product) -> list[str]:
        body, size = stage.epilogue, stage.dtype.itemsize
        share, tiles = self._layout.share(stage), self._layout.tiles(stage)
        turns = math.ceil(body.rows * tiles * TILE / THREADS)
        sums = "int" if stage.dtype == torch.int8 else "float"
        pitch = geometry.staged_pitch(stage.depth * size)
        writer = Writer(body, turns, self._fault, "i64" if sums == "int" else sums, pitch)
        shape = (
            TYPES[stage.dtype],
            sums,
            body.rows,
            stage.depth * size,
            len(stage.weight_strides),
            tiles,
        )
        if stage.row_stride is None:
            rows = f"block.shared.scratch, {pitch}"
        else:
            rows = f"block.global<char>(operands[{len(body.operands)}]), {stage.row_stride * size}"
        each_pass = [
            f"Spot at[{turns}]; EACH(r, {turns}) at[r] = Own::spot(first, end, r);",
            *writer.loads(),
            f"Own::multiply(block, {rows}, end - first);",
            *_store(writer, body, stage.store),
        ]
        return [
            f"using Own = Product<{', '.join(map(str, shape))}>;",
            *writer.pointers(),
            f"const u32 end = min((rank + 1) * {share}, {body.columns}u);",
            *_block(
                f"for (u32 first = rank * {share}; first < end; first += Own::COLUMNS)", each_pass
            ),
        ]

    def _attention(self, number: int, stage: form.Attention) -> list[str]:
        fields = {"query": "void", "key": "void", "value": "void", "out": "void"}
        fields |= {"bias": "void"} if stage.bias_strides else {}
        fields |= {"table": "int"} if stage.page else {}
        fields |= {"lengths": "int"} if stage.page and stage.lengths is None else {}
        fields |= {"logarithms": "float"} if stage.splits > 1 else {}
        return [
            "AttentionOperands given{};",
            *(
                f"given.{name} = block.global<{fields[name]}>(operands[{at}]);"
                for at, name in enumerate(fields)
            ),
            *([f"given.lengths = lengths_of_Shape{number};"] if stage.lengths else []),
            f"given.bad_block = {self._fault(BAD_BLOCK)};",
            f"given.bad_length = {self._fault(BAD_LENGTH)};",
            f"Attention<Shape{number}>::run(block, rank, given);",
        ]


def _shape(name: str, stage: form.Attention) -> str:
    sizes = {name.upper(): int(x) for name, x in vars(stage).items() if isinstance(x, int)}
    strides = {
        f"{tensor.upper()}_STRIDE_{axis}": stride
        for tensor in ("query", "key", "value", "out", "bias", "table")
        for axis, stride in enumerate(getattr(stage, f"{tensor}_strides") or (0, 0, 0, 0))
    }
    fields = [
        f"using Type = {TYPES[stage.dtype]};",
        _constants("static constexpr int", sizes | {"HAS_BIAS": int(bool(stage.bias_strides))}),
        _constants("static constexpr i64", strides),
        f"INLINE static float scale() {{ return {spell_float(stage.scale)}; }}",
    ]
    counts = ", ".join(map(str, stage.lengths or ()))
    lengths = f"__device__ const int lengths_of_{name}[] = {{{counts}}};\n"
    return "\n".join(_block(f"struct {name}", fields)) + ";\n" + (lengths if stage.lengths else "")


def _store(writer: Writer, body: form.Body, store: form.Store) -> list[str]:
    target = body.operands[store.operand]
    return writer.store(f"p{store.operand}", target, store.index, store.condition)


def _constants(prefix: str, values: dict[str, int]) -> str:
    return f"{prefix} {', '.join(f'{name} = {value}' for name, value in values.items())};"


def _block(heading: str, lines: list[str]) -> list[str]:
    return [f"{heading} {{", *(textwrap.indent(line, "  ") for line in lines), "}"]
