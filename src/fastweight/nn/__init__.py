"""Modules to build a model from."""

from fastweight.nn.layers import GatedDeltaNet, KimiDeltaAttention
from fastweight.nn.parts import GatedRMSNorm, ShortConvolution

__all__ = ["GatedDeltaNet", "GatedRMSNorm", "KimiDeltaAttention", "ShortConvolution"]
