"""`torch_npu.npu._npugraph_handlers`: how each updatable operator is captured and updated."""

from anynpu.graphs.handlers import npugraph_handler
from anynpu.graphs.handlers.npugraph_handler import (
    NpuGraphOpHandler,
    handler_of,
    register_npu_graph_handler,
    updatable_arguments,
)

__all__ = [
    "NpuGraphOpHandler",
    "handler_of",
    "npugraph_handler",
    "register_npu_graph_handler",
    "updatable_arguments",
]
