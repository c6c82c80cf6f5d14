"""Adapters for the signatures of other libraries."""
