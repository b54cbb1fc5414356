"""The C++ core's functions, which `load` puts in this module. core.pyi declares them."""

import importlib.util
from pathlib import Path
from typing import NoReturn

from anynpu.native import build


def load(cache: Path) -> None:
    path = build.ensure_built(cache) / build.PYTHON_MODULE
    spec = importlib.util.spec_from_file_location("anynpu.native._core", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    globals().update((name, value) for name, value in vars(module).items() if name[0] != "_")
    del globals()["__getattr__"]


def __getattr__(name: str) -> NoReturn:
    if name.startswith("_"):
        raise AttributeError(name)
    raise RuntimeError("There is no npu device in this process, because ANYNPU_ENGINE=off.")
