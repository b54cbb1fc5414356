"""The private names that programs take from torch_npu's extension module."""

# ruff: noqa: F401

from anynpu.graphs.capture import _NPUGraph
from anynpu.graphs.capture import graph_pool_handle as _graph_pool_handle
from anynpu.graphs.capture import weak_ref_tensor as _weak_ref_tensor
from anynpu.graphs.groups import TaskGroupHandle as _NPUTaskGroupHandle
from anynpu.graphs.groups import graph_task_group_begin as _graph_task_group_begin
from anynpu.graphs.groups import graph_task_group_end as _graph_task_group_end
from anynpu.graphs.groups import graph_task_update_begin as _graph_task_update_begin
from anynpu.graphs.groups import graph_task_update_end as _graph_task_update_end
