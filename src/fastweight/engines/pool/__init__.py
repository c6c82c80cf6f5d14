"""Whole mixers, served from a pool that defers its writes."""
