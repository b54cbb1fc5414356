"""What a program gets when it asks for a name of torch_npu that anynpu lacks."""

import functools
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch
import wrapt


def refuse(module: str, name: str) -> NoReturn:
    path = vars(sys.modules[module]).get("__path__") if module in sys.modules else None
    if path and PathFinder.find_spec(name, path):
        raise AttributeError(f"module {module!r} has no attribute {name!r} until it is imported")
    raise AttributeError(
        f"module {module!r} has no attribute {name!r}: anynpu does not have it. "
        "`anynpu check PATH` lists all that a program uses and anynpu lacks."
    ) from None


def explain_in(package: str) -> None:
    """Has the package and its modules refuse in that way, each once it is imported."""
    folder = Path(sys.modules[package].__path__[0])
    names = {name for name in list(sys.modules) if name.startswith(f"{package}.")}
    for file in folder.rglob("*.py"):
        parts = file.relative_to(folder).with_suffix("").parts
        names.add(".".join([package, *parts]).removesuffix(".__init__"))
    for name in names:
        wrapt.register_post_import_hook(functools.partial(_explain, name), name)


def explain_in_operators() -> None:
    torch.ops.npu.__class__ = _Operators


def _explain(name: str, module: ModuleType) -> None:
    vars(module).setdefault("__getattr__", functools.partial(refuse, name))


class _Operators(torch._ops._OpNamespace):
    __module__ = torch._ops.__name__  # each operator's own is made from it, and FX prints that

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            refuse(self.__name__, name)
