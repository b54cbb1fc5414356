"""Importing `transfer_to_npu` from here makes CUDA programs use npu."""
