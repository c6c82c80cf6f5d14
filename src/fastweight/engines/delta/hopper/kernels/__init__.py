"""The Hopper kernels and their roles."""
