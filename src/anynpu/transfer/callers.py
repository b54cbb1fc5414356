"""Names that mean one thing to a program, and another to the libraries under it."""

import functools
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from anynpu.device.dynamo import never_compile

# Takes the name of the module that is asking.
Audience = Callable[[str], bool]

_LIBRARIES = frozenset({"anynpu", "functorch", "torch", "torch_npu", "triton"})
# These ask whether there is a real CUDA, for the sake of extensions that need one.
_PROBES = frozenset(
    {
        "accelerate.utils.imports",
        "diffusers.utils.import_utils",
        "peft.import_utils",
        "transformers.utils.import_utils",
        "trl.import_utils",
    }
)


@functools.cache
def programs(module: str) -> bool:
    return module.partition(".")[0] not in _LIBRARIES and module not in _PROBES


@functools.cache
def programs_and_layers(module: str) -> bool:
    """These parts of PyTorch pass on their caller's device, or call a method for it."""
    passing_on = ("torch.nn.", "torch.optim.swa_utils", "torch.signal.", "torch.utils._pytree")
    return programs(module) or module.startswith(passing_on)


class Redirected:
    """An attribute of a module. The module's own globals keep the original."""

    def __init__(self, name: str, original: Any, replacement: Any, audience: Audience) -> None:
        self._name, self._audience = name, audience
        self._original, self._replacement = original, replacement

    def value_for(self, module: types.ModuleType, asker: str) -> Any:
        try:
            value = module.__dict__[self._name]
        except KeyError:
            raise AttributeError(self._name) from None
        # Whatever the program has put there since, such as a mock, is for everyone.
        return self._replacement if value is self._original and self._audience(asker) else value

    def __get__(self, module: types.ModuleType | None, kind: type | None = None) -> Any:
        if module is None:
            return self
        return self.value_for(module, sys._getframe(1).f_globals.get("__name__", ""))

    def __set__(self, module: types.ModuleType, value: Any) -> None:
        if not programs(sys._getframe(1).f_globals.get("__name__", "")):
            self._original = value  # as when CUDA starts, and fills in its generators
        module.__dict__[self._name] = self._original if value is self._replacement else value

    def __delete__(self, module: types.ModuleType) -> None:
        del module.__dict__[self._name]


never_compile(Redirected.__get__)


def redirect(
    module: types.ModuleType, replacements: Mapping[str, Any], audience: Audience = programs
) -> None:
    """Other attributes of the module are as quick to read as before."""
    attributes = {
        name: Redirected(name, vars(module).setdefault(name, new), new, audience)
        for name, new in replacements.items()
    }
    module.__class__ = type("RedirectedModule", (type(module),), attributes)


def redirect_method(kind: type, name: str, replacement: Any, audience: Audience) -> None:
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return (replacement if audience(asker) else original)(*args, **kwargs)

    never_compile(method)
    setattr(kind, name, method)
