"""Cuts a graph into kernels over ranges. Private."""
