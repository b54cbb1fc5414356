"""Compiles CUDA C++ that is written on primitives.cuh for the CPU. See emulated.h."""

import ctypes
import tempfile
from pathlib import Path

from anynpu.engines import cache
from anynpu.native.build import Compiler

PRIMITIVES = Path(__file__).with_name("emulated.h")
_ENTRY = """
extern "C" void launch_{name}(u32 blocks, u32 threads, const char* packed, bool backwards) {{
  static Arguments arguments;
  memcpy(&arguments, packed, sizeof arguments);
  emulator::launch(blocks, threads, backwards, [] {{ {name}(arguments); }});
}}
"""
# A sanitizer in CXX could not follow the coroutines.
_FLAGS = """
    -std=c++20 -Og -w -shared -fPIC -fno-gnu-unique -fno-strict-aliasing -fno-sanitize=all
    -fsanitize=alignment,bounds,signed-integer-overflow -fsanitize-undefined-trap-on-error
"""


def kernels(source, *names):
    """Each takes its blocks and threads, its packed arguments, and whether to go backwards."""
    text = source + "".join(_ENTRY.format(name=each) for each in names)
    library = ctypes.CDLL(str(cache.stored((text, _FLAGS), ".so", lambda: _compile(text))))
    return [library[f"launch_{each}"] for each in names]


def _compile(text):
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "kernel.cpp"), Path(folder, "kernel.so")
        source.write_text(text)
        Compiler.find().run(*_FLAGS.split(), source, "-o", library)
        return library.read_bytes()
