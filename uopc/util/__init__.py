"""Plumbing that knows nothing of tensors or kernels."""
