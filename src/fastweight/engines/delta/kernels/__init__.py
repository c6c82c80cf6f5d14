"""Triton kernels of the chunked gated delta rule."""
