"""Triton kernels of the pool engine."""
