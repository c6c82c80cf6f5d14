"""Gluon device functions for Hopper GPUs."""
