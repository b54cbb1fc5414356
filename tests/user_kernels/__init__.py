"""Users' Triton kernels."""
