"""Tensors to and from Python, NumPy and other libraries."""
