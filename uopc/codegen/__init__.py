"""Lowers a scheduled kernel to loops over vectors, and renders them. Private."""
