"""The C++ names that generated code uses for npu."""

from anynpu.compiler.packages.overrides import NewNPUDeviceOpOverrides

__all__ = ["NewNPUDeviceOpOverrides"]
