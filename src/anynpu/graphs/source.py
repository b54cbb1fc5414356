"""Finds the user's line behind a call."""

import inspect
import os

import torch

_LIBRARY_FOLDERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


def caller() -> str:
    """The innermost `file:line` outside PyTorch and anynpu."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    if frame is None:
        return "an unknown line"
    # A file name may hold bytes that are not text.
    name = os.fsencode(frame.f_code.co_filename).decode(errors="replace")
    return f"{name}:{frame.f_lineno}"
