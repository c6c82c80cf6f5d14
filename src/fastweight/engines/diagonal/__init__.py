"""Attention whose state decays by channel. docs/diagonal-decay.md derives it, with these names."""
