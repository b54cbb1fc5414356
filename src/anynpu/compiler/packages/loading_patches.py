"""Lets `aoti_load_package` open a package whose device is npu."""

from collections.abc import Callable
from typing import Any

import wrapt

from anynpu import engines


def apply() -> None:
    wrapt.wrap_function_wrapper("torch._inductor.codecache", "get_device_information", _of_engine)


def _of_engine(original: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    """The loader warns if this differs from what the package recorded, which is the engine's."""
    return original(engines.current().name) if args == ("npu",) else original(*args, **kwargs)
