"""`torch.npu.graphs`."""

# ruff: noqa: F401

from anynpu.device.streams import is_current_stream_capturing
from anynpu.graphs import snapshots
from anynpu.graphs.callables import make_graphed_callables
from anynpu.graphs.capture import NPUGraph, graph, graph_pool_handle
from anynpu.graphs.groups import (
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
)

_NPUGRAPH_TENSOR_PTR_SPEC_MARKER = snapshots.POINTER_MARKER
_NPUGRAPH_TENSOR_BUFFER_SPEC_MARKER = snapshots.BUFFER_MARKER
_make_npugraph_tensor_ptr_spec = snapshots.pointer_spec
_materialize_npugraph_tensor_arg = snapshots.materialize
