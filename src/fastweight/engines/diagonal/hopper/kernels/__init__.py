"""Kernels in Gluon, of one warpgroup each."""
