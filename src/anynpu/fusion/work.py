"""The things that a replay runs: launches as they were captured, and kernels that replace some."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from anynpu.fusion.form import Node
from anynpu.fusion.resident.form import Resident
from anynpu.fusion.scopes import Scopes
from anynpu.fusion.views import View
from anynpu.native import core

# On npu, on the host, or undefined.
Operand = View | Tensor | None


@dataclass(eq=False, kw_only=True)
class Work:
    stream: int
    reads: list[View]
    writes: list[View]  # which it may read as well
    # It may depend on anything, and anything on it.
    is_opaque: bool = False
    is_transfer: bool = False  # to or from the host

    @property
    def transients(self) -> set[int]:
        return {view.transient for view in self.reads + self.writes} - {0}

    def conflicts_with(self, other: "Work") -> bool:
        """Whether the two must keep their order."""
        return (
            self.is_opaque
            or other.is_opaque
            or (self.is_transfer and other.is_transfer)
            or any(map(self.overwrites, other.reads + other.writes))
            or any(map(other.overwrites, self.reads))
        )

    def overwrites(self, view: View) -> bool:
        return self.is_opaque or any(map(view.overlaps, self.writes))


@dataclass(eq=False, kw_only=True)
class Launch(Work):
    captured: "core.Launch"
    position: int  # of its entry, on the tape
    entry: "core.TapeEntry"
    scopes: Scopes
    inputs: list[Operand]
    outputs: list[Operand]
    # The rest is only for an operator. Its arguments have numbers where the caller gave them.
    op: OpOverload | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        """The same for all the forms of an aten operator: "add" for `add_.Tensor` and `add.out`."""
        if self.op is None or self.op.namespace != "aten":
            return self.entry.name
        return self.op._opname.removesuffix("_")

    @property
    def out_names(self) -> list[str]:
        return [each.name for each in self.op._schema.arguments if each.is_out] if self.op else []

    @property
    def given(self) -> dict[str, Any]:
        """Its arguments, without those that take its results."""
        outs = self.out_names
        return {name: each for name, each in self.arguments.items() if name not in outs}

    @property
    def members(self) -> list["Launch"]:
        return [self]

    def __str__(self) -> str:
        return f"{self.entry.name} at {self.entry.source}"


@dataclass(eq=False, kw_only=True)
class Fused(Work):
    """Its kernel takes `reads`, then `writes`, and then a tensor of `numbers` if there are any."""

    # In their place they would compute the same.
    members: list[Launch]
    node: Node | Resident
    ending: str  # why it has no more members
    numbers: list[float] = field(default_factory=list)

    def __str__(self) -> str:
        return f"the super kernel of {', '.join(map(str, self.members))}"


Unit = Launch | Fused
