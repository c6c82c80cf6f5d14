"""Triton kernels of the step engine."""
