"""Runs the CUDA C++ of a resident kernel on the cpu engine. See emulated.h."""

import ctypes
import itertools
import os
import subprocess
import tempfile
from pathlib import Path

import torch

from anynpu.engines import cache
from anynpu.fusion.emitters.cuda import resident
from anynpu.fusion.emitters.cuda.resident import source
from anynpu.fusion.emitters.cuda.resident.geometry import Geometry

_ENTRY = """
extern "C" void launch(const char* packed, bool backwards) {
  static Arguments arguments;
  memcpy(&arguments, packed, sizeof arguments);
  emulator::launch(BLOCKS, THREADS + 32 * (1 + COPIERS), backwards, [] { resident(arguments); });
}
"""
_FLAGS = """
    -xc++ -std=c++20 -Og -w -shared -fPIC -fno-gnu-unique -fno-strict-aliasing
    -fsanitize=alignment,bounds,signed-integer-overflow -fsanitize-undefined-trap-on-error
"""


def launcher(node, blocks):
    """Its launches take the blocks and the warps in one order, and then in the other."""
    layout = Geometry(node, blocks, 99 * 1024)
    text = source.write(layout, Path(__file__).with_name("emulated.h")) + _ENTRY
    library = ctypes.CDLL(str(cache.stored((text, _FLAGS), ".so", lambda: _compile(text))))
    orders = itertools.cycle((False, True))

    def launch(tensors):
        packed, (workspace, *_tables) = resident.arguments(
            layout, resident.Pace(page_time=4, lookahead=2), tensors, torch.from_numpy
        )
        workspace.fill_(0xFF)  # NaN
        library.launch(packed, next(orders))

    return launch


def _compile(text):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = [os.environ.get("CXX", "c++"), *_FLAGS.split(), "-", "-o", library]
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return library.read_bytes()
