"""Modules to build a model from."""

from fastweight.nn.gated_deltanet import GatedDeltaNet
from fastweight.nn.parts import GatedRMSNorm, ShortConvolution

__all__ = ["GatedDeltaNet", "GatedRMSNorm", "ShortConvolution"]
