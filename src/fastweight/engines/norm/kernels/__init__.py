"""The gated norm in Triton."""
