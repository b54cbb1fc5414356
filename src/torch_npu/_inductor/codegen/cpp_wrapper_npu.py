"""What writes the C++ that launches Triton kernels."""

from anynpu.compiler.groups.cuda.cpp_launcher import CppWrapperNpu, DeferredNpuTritonCallWrapper

__all__ = ["CppWrapperNpu", "DeferredNpuTritonCallWrapper"]
