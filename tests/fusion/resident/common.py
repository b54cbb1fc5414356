"""What the tests of resident kernels share."""

from anynpu.fusion import options
from anynpu.fusion.resident.stretches import Finder
from anynpu.fusion.tape import Tape

SMALL = {"layers": 2, "width": 128, "heads": 4, "kv_heads": 2, "mlp_width": 208, "vocabulary": 150}


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def planned(graph, blocks):
    tape, chosen = Tape(graph._graph), options.read(None, None)
    ((launches, _),) = tape.pieces(chosen)
    kernels = Finder(tape, chosen, blocks, lambda _: None).kernels(launches, "")
    return [each.node for each in kernels.values()]
