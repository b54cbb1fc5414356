"""`npu_fusion_attention`, which has a backward pass and runs on PyTorch's own kernels.

fusion.py      its contract
operators.py   the differentiable operator under it, and the choice of a kernel
pieces.py      packed sequences and bottom-right masks, for kernels that lack them
cpu.py, cuda.py, blockwise.py   the kernels, which problem.py describes
"""
