"""Grouped and quantised matrix products.

grouped.py, quantized.py   the operators and their checks
products.py   the kernels under them, and what follows a product
weights.py    integer weights
"""
