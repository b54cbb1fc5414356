"""Building C++ extensions."""

from anynpu.native.extensions import NpuExtension, include_paths, library_paths

__all__ = ["NpuExtension", "include_paths", "library_paths"]
