"""Teaches Dynamo what `torch.npu` means inside compiled code."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch._dynamo import assume_constant_result, register_backend, trace_rules, variables
from torch._dynamo.exc import unimplemented
from torch._dynamo.variables import streams
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.ctx_manager import AutocastModeVariable

from anynpu import npu
from anynpu.compiler import user_kernels
from anynpu.device import devices

# Answered once while tracing. The second group can change, so Dynamo guards on the answer.
_CONSTANT = (
    npu.device_count,
    npu.get_device_name,
    npu.get_soc_version,
    npu.is_available,
    npu.is_bf16_supported,
)
_GUARDED = (npu.current_device, npu.is_initialized, npu.is_current_stream_capturing)


def apply() -> None:
    rules = {
        f"{query.__module__}.{query.__name__}": variables.TorchInGraphFunctionVariable
        for query in _CONSTANT + _GUARDED
    }
    trace_rules.torch_name_rule_map.append(rules)
    trace_rules.get_torch_obj_rule_map.cache_clear()
    folded: Any = torch_variables  # its tables are declared as lists, then made dicts
    folded.constant_fold_functions.update(dict.fromkeys(_CONSTANT + _GUARDED))
    folded.constant_fold_functions_need_guards.update(dict.fromkeys(_GUARDED))
    assume_constant_result(npu.get_device_properties)  # a folded result must be a literal
    # The rest acts on the device at once, so it ends the graph instead of being traced into.
    for module in (devices, npu.memory, npu.random, npu.streams):
        trace_rules.add(module.__name__)

    register_backend(_npugraphs, name="npugraphs")
    wrapt.wrap_function_wrapper(variables.UserDefinedClassVariable, "call_function", _autocast)
    wrapt.wrap_function_wrapper(streams.StreamVariable, "enter", _break_at_streams)
    wrapt.wrap_function_wrapper(streams.StreamVariable, "call_method", _break_at_streams)
    wrapt.wrap_function_wrapper(streams.EventVariable, "call_method", _break_at_streams)
    user_kernels.patch_if_installed("dynamo_patches")


def _npugraphs(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    from anynpu.compiler import npugraphs_backend  # it imports Inductor, which takes seconds

    return npugraphs_backend.compile_graph(module, inputs)


def _autocast(original: Callable[..., Any], variable: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo knows `torch.autocast`, and not its subclasses."""
    if variable.value is not npu.amp.autocast:
        return original(*args, **kwargs)
    _tracer, given, named = args
    call = inspect.signature(npu.amp.autocast).bind(*given, **named)
    call.apply_defaults()
    return AutocastModeVariable.create(torch.autocast, ["npu"], call.arguments)  # type: ignore[arg-type]


def _break_at_streams(original: Callable[..., Any], variable: Any, args: Any, kwargs: Any) -> Any:
    """A compiled graph is one task on one stream, so it cannot hold a switch or a wait."""
    if variable.value.device.type == "npu":
        unimplemented(
            gb_type="npu stream or event",
            context=repr(variable.value),
            explanation="A compiled npu graph runs on one stream, so streams and events end it.",
            hints=["Use the stream outside the compiled function, or inside a custom operator."],
        )
    return original(*args, **kwargs)
