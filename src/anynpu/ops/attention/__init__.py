"""Attention.

fusion.py      npu_fusion_attention's contract
layouts.py     its layouts, as views in the kernels' one layout
operators.py   the differentiable operator under it, and the choice of a kernel
pieces.py      packed sequences and bottom-right masks, for kernels that lack them
cpu.py, cuda.py, blockwise.py   the kernels, which problem.py describes
"""
