"""Capture and replay. Note [Graphs] in the core says how a graph is held and run."""

from anynpu.engines.cuda import graphs as cuda_graphs
from anynpu.graphs import callbacks, capture, source
from anynpu.native import core


def register() -> None:
    callbacks.register()
    core.install_graph_hooks(
        caller=source.caller, graph=capture.NPUGraph, cuda_pool=cuda_graphs.Pool
    )
