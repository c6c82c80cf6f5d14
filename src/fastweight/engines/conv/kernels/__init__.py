"""The convolution in Triton."""
