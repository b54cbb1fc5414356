"""Triton kernels for the `cuda` engine. Each reads its inputs once, and writes its results once.

A public function here takes CUDA tensors, and stands for the engine kernel of the same name, which
defines what it computes. registry.py imports its module on first use.
"""
