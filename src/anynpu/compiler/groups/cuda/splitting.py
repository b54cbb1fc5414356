"""A reduction that each launch may split over several programs, or not.

Inductor decides on a split from the first size, and lowers it as two kernels. Here it is one kernel
instead, adapted from Inductor's cooperative reductions. RSPLIT is the most programs that can share
the reduced axis, and the grid's first dimension is how many do. With RSPLIT=1 it compiles to the
plain loop.
"""

import math
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._inductor import config
from torch._inductor.codegen.common import DeferredLine
from torch._inductor.codegen.simd import SIMDScheduling, constant_repr
from torch._inductor.codegen.triton import CooperativeReductionWorkspaceCache, TritonKernel
from torch._inductor.runtime.hints import TRITON_MAX_BLOCK, DeviceProperties
from torch._inductor.utils import triton_type
from torch._inductor.virtualized import V
from torch.utils._sympy.value_ranges import ValueRanges

from anynpu.compiler.groups.cuda.candidates import WIDEST_SPLIT_TILE
from anynpu.compiler.groups.plan import MOST_PROGRAMS_DOWN

_COUNTER_BYTES = 4
# Long enough that Inductor looks at the strides, to tell an inner reduction from an outer one.
_NEUTRAL_LENGTH = sympy.Integer(4096)


def leave_whole(num_splits: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Inductor's verdict on a reduction's layout, with no split and no regard to the first size."""
    ranges = [size if size == 1 else sympy.Integer(2) for size in arguments["ranges"]]
    with config.patch(split_reductions=False):
        return num_splits(**arguments | {"ranges": ranges, "reduction_numel": _NEUTRAL_LENGTH})


class SplittableKernel(TritonKernel):
    """Differs from its base only if `cooperative_reduction` is set."""

    counter_bytes = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        device = V.graph.get_current_device_or_throw()
        self.processors = DeviceProperties.create(device).multi_processor_count
        self._read_by_all: set[str] = set()
        super().__init__(*args, **kwargs)

    def init_cooperative_reduction(self) -> None:
        for tree in self.range_trees:
            if tree.grid_dim is not None:
                tree.grid_dim += 1
        # The loop's counter passes the end by up to a tile, and must not wrap.
        last = self.features.reduction_numel + TRITON_MAX_BLOCK["R0_"]
        if not SIMDScheduling.can_use_32bit_indexing(last, []):
            self.features.select_index_dtype = lambda: torch.int64  # type: ignore[assignment]
        # Inductor's own semaphores would be zeroed at every call, split or not.
        self.counter_bytes = math.ceil(self.processors * _COUNTER_BYTES / 128) * 128
        workspace, _, _ = self.args.workspace(sympy.Integer(self.counter_bytes), False)
        self.semaphores_name = f"{workspace}.to(tl.pointer_type(tl.uint32))"
        self.cooperative_reduction_workspace_cache = CooperativeReductionWorkspaceCache(self.args)
        self.body.splice(
            """\
            HAS_RSPLIT: tl.constexpr = RSPLIT > 1
            rsplit_id = 0
            rsplit_start = 0
            rsplit_end = rnumel
            if HAS_RSPLIT:
                rsplit_id = tl.program_id(0)
                rsplit_chunk = tl.cdiv(tl.cdiv(rnumel, RBLOCK), tl.num_programs(0)) * RBLOCK
                rsplit_start = rsplit_id * rsplit_chunk
                rsplit_end = rsplit_start + tl.minimum(rsplit_chunk, rnumel - rsplit_start)
            """
        )

    def init_cooperative_reduction_mask(self) -> None:
        self.body.splice(
            """\
            rsplit_arange = tl.arange(0, RSPLIT)[None, :]
            rsplit_mask = rsplit_arange < tl.num_programs(0)
            rsplit_slot = tl.program_id(1) * tl.num_programs(0) * XBLOCK + tl.arange(0, XBLOCK)[:, None]
            """  # noqa: E501
        )

    def codegen_cooperative_reduction_peer_combine(
        self, result_var: Any, dtype: torch.dtype, default_val: Any
    ) -> Any:
        """Partial results have a slot for each program, so the workspace has a fixed size."""
        size = self.processors * WIDEST_SPLIT_TILE * dtype.itemsize
        workspace, _, offset = self.args.workspace(sympy.Integer(size), False)
        slots, pointer = f"{result_var}_slots", f"tl.pointer_type({triton_type(dtype)})"
        self.post_loop_combine.writelines(
            [
                f"{slots} = ({workspace} + {offset}).to({pointer}) + rsplit_slot",
                f"tl.store({slots} + rsplit_id * XBLOCK, {result_var})",
            ]
        )
        peers = self.create_cse_var(
            f"{result_var}_peers",
            shape=["XBLOCK", "RSPLIT"],
            dtype=dtype,
            bounds=ValueRanges.unknown(),
        )
        place, other = f"{slots} + rsplit_arange * XBLOCK", constant_repr(default_val)
        self.post_loop_store.writeline(f"{peers} = tl.load({place}, rsplit_mask, other={other})")
        return peers

    def guard_cooperative_store(self, name: str, buffer: Any) -> Any:
        """One program stores a row's result, once all have read whatever it may overwrite."""
        if self._read_by_all & {*self.args.inplace_buffers, *self.mutations}:
            self._read_by_all.clear()
            barrier = f"triton_helpers.x_grid_barrier({self.semaphores_name} + tl.program_id(1))"
            buffer.splice(f"if HAS_RSPLIT:\n    {barrier}")
        buffer.writeline(DeferredLine(name, "if rsplit_id == 0:"))
        return buffer.indent()

    def needs_yz_grid_overflow(self, entry: Any) -> bool:
        if self.cooperative_reduction and entry.grid_dim == 1:
            return not V.graph.sizevars.statically_known_leq(entry.numel, MOST_PROGRAMS_DOWN)
        return super().needs_yz_grid_overflow(entry)

    def load(self, name: str, index: sympy.Expr) -> Any:
        if not self.inside_reduction or not any(
            symbol in self.range_trees[-1].var_ranges for symbol in index.free_symbols
        ):
            self._read_by_all.add(name)
        return super().load(name, index)

    def _get_heuristic(self) -> str:
        return super()._get_heuristic().removeprefix("cooperative_")
