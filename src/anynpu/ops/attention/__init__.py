"""Attention, for training and for inference. layouts.py serves both."""
