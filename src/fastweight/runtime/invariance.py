"""The batch-invariant mode."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_wanted: bool | None = None  # process-wide, as a forced back end is


@contextmanager
def batch_invariant(enabled: bool = True) -> Iterator[None]:
    """Make a sequence's results the same, bit for bit, whatever else is in its batch.

    Long sequences are then not split in time, so a batch of a few is slower. It holds for the whole
    process and overrides `FASTWEIGHT_BATCH_INVARIANT`. A backward pass uses the setting that its
    forward pass had.
    """
    global _wanted
    if not isinstance(enabled, bool):
        raise ValueError(f"enabled: expected True or False, got {enabled!r}")
    previous, _wanted = _wanted, enabled
    try:
        yield
    finally:
        _wanted = previous


def wanted_invariance() -> bool | None:
    """What the innermost `batch_invariant` was given, if there is one."""
    return _wanted


def invariant_by_default() -> bool:
    value = os.environ.get("FASTWEIGHT_BATCH_INVARIANT") or "0"
    if value not in ("0", "1"):
        raise ValueError(f"FASTWEIGHT_BATCH_INVARIANT: expected 0 or 1, got {value!r}")
    return value == "1"
