"""`anynpu names`. Its output is docs/supported.md."""

import argparse
import importlib
import pkgutil
import sys
import textwrap
from collections.abc import Iterator
from types import ModuleType

SUMMARY = "print, in Markdown, the names of torch_npu that anynpu has"
_INTRODUCTION = """\
# Supported names

`anynpu names` prints this page. `torch_npu.npu` is `torch.npu`, whose submodules `graphs`,
`memory`, `random` and `streams` repeat its names. Each operator is also in `torch.ops.npu`.
[`anynpu check`](porting.md#finding-what-is-missing) finds what a program uses beyond these.
"""


def run(options: argparse.Namespace) -> int:
    sys.stdout.write(page())
    return 0


def page() -> str:
    sections = [
        f"## `{module}`\n\n" + textwrap.fill(", ".join(f"`{name}`" for name in names), 100) + "\n"
        for module, names in sorted(by_module().items())
        if names
    ]
    return "\n".join([_INTRODUCTION, *sections])


def by_module() -> dict[str, list[str]]:
    package = importlib.import_module("torch_npu")
    found = {"torch_npu": package, "torch_npu._C._distributed_c10d": package._C._distributed_c10d}
    found |= {"torch.npu": package.npu, "torch.npu.amp": package.npu.amp}
    for module in pkgutil.walk_packages(package.__path__, "torch_npu."):
        if not module.name.endswith("transfer_to_npu"):
            found[module.name] = importlib.import_module(module.name)
    return {name: sorted(set(_offered(module))) for name, module in found.items()}


def _offered(module: ModuleType) -> Iterator[str]:
    yield from (each.name for each in pkgutil.iter_modules(getattr(module, "__path__", [])))
    if hasattr(module, "__all__"):
        yield from module.__all__
        return
    for name, value in vars(module).items():
        is_foreign_module = isinstance(value, ModuleType) and "npu" not in value.__name__
        if not name.startswith("__") and not is_foreign_module and name != "_missing":
            yield name
