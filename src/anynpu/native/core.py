"""The C++ core's functions, which `load` puts in this module. core.pyi declares them."""

import importlib.util
from pathlib import Path
from typing import NoReturn

from anynpu.native import build

_CORE_LIBRARY = "libtorch_npu.so"
_PYTHON_MODULE = "_core.so"


def _link(folder: Path, objects: dict[str, Path], compiler: build.Compiler) -> None:
    binding = objects.pop("python")
    compiler.run(
        *("-shared", "-o", folder / _CORE_LIBRARY, f"-Wl,-soname,{_CORE_LIBRARY}"),
        *objects.values(),
        *build.TORCH_LIBRARIES,
        "-Wl,--no-undefined",
    )
    compiler.run(
        *("-shared", "-o", folder / _PYTHON_MODULE, binding, folder / _CORE_LIBRARY),
        *build.TORCH_LIBRARIES,
        *("-ltorch_python", "-Wl,-rpath,$ORIGIN"),
    )


LIBRARY = build.Library(
    "the native core",
    Path(__file__).parent / "csrc",
    (_CORE_LIBRARY, _PYTHON_MODULE),
    _link,
    needs_python=True,
)


def load(cache: Path) -> None:
    path = build.ensure_built(LIBRARY, cache) / _PYTHON_MODULE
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
