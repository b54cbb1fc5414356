"""What a program gets when it asks for a name of torch_npu that anynpu lacks."""

import functools
import sys
from importlib.machinery import PathFinder
from typing import NoReturn


def refuse(module: str, name: str) -> NoReturn:
    path = vars(sys.modules[module]).get("__path__") if module in sys.modules else None
    if path and PathFinder.find_spec(name, path):
        raise AttributeError(f"module {module!r} has no attribute {name!r} until it is imported")
    raise AttributeError(
        f"module {module!r} has no attribute {name!r}: anynpu does not have it. "
        "`anynpu check PATH` lists all that a program uses and anynpu lacks."
    )


def explain_in(package: str) -> None:
    """Has the package, and those of its modules that are imported by now, refuse in that way."""
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{package}."):
            vars(module).setdefault("__getattr__", functools.partial(refuse, name))
