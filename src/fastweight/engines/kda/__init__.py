"""Kimi Delta Attention by chunks: the delta engine's problem, with a gate per key channel."""
