"""The Hopper kernels, and the tiles that they share."""
