"""Importing this makes programs that were written for CUDA use npu."""

from anynpu import transfer

transfer.apply()
