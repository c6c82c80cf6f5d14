"""Putting fastweight into other libraries' models."""
