"""Private. Triton device functions that kernels share, each beside the host code that feeds it."""
