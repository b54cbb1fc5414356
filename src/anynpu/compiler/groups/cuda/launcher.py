"""What generated Python calls in a grouped kernel's place."""

import operator
from typing import Any

from torch._inductor.codecache import CudaKernelParamCache

from anynpu.compiler.groups.cuda.description import splits
from anynpu.compiler.groups.cuda.variants import Variants
from anynpu.compiler.groups.plan import LOAD_META, Plan
from anynpu.compiler.settled import SettledKernel

_MOST_REMEMBERED = 4096


class GroupedLauncher:
    def __init__(self, variants: Variants, winners: dict[int, str]) -> None:
        self._variants = variants
        active = {name: variants.get(name) for name in winners.values()}
        meta = next(iter(active.values())).inductor_meta
        saved = {name: _save(active[name]) for name in active} if meta.get("store_cubin") else {}
        load_meta = {name: {key: saved[name][key] for key in LOAD_META} for name in saved}
        plan = variants.description.plan(winners, load_meta)
        self.inductor_meta = meta | {
            "kernel_name": variants.kernel_name,
            "grid_type": "GridNpu",
            "extra_launcher_args": [],
            "grouped_candidate_plan": plan,
        }
        if saved:
            params = next(iter(saved.values()))
            given = [each for each in params["def_args"] if each not in meta["extra_launcher_args"]]
            changes = {"def_args": given, "inductor_meta": self.inductor_meta}
            CudaKernelParamCache.cache[variants.kernel_name] = params | changes
        self.plan = Plan.parse(plan)
        self._sizes_of = operator.itemgetter(*self.plan.axis_arguments.values())
        self._kernels = {name: SettledKernel(tuner) for name, tuner in active.items()}
        self._launches: dict[Any, tuple[SettledKernel, tuple[int, int, int], str | None]] = {}

    def run(self, *arguments: Any, stream: int) -> None:
        sizes = self._sizes_of(arguments)
        kernel, grid, split = self._launches.get(sizes) or self._choose(sizes, arguments)
        if split:
            self._variants.prepare(split, arguments, grid[0])
        kernel.launcher()(*arguments, *grid, stream=stream)

    def _choose(self, sizes: Any, arguments: tuple[Any, ...]) -> Any:
        name, policy = self.plan.choose(arguments)
        split = name if splits(self.plan.variants[name]["config"]) else None
        if len(self._launches) >= _MOST_REMEMBERED:
            self._launches.clear()
        launch = self._kernels[name], self.plan.grid(policy, arguments), split
        self._launches[sizes] = launch
        return launch


def _save(variant: Any) -> dict[str, Any]:
    """Writes the binary where the C++ wrapper expects it."""
    variant.save_gpu_kernel(None, variant.launchers[0])
    return CudaKernelParamCache.cache[variant.inductor_meta["kernel_name"]]
