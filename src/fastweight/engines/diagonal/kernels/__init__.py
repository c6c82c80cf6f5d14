"""Triton kernels of the diagonal engine."""
