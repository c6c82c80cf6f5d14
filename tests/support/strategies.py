"""What the property tests share."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

LENGTHS = st.lists(st.integers(0, 70) | st.sampled_from([63, 64, 65, 128]), min_size=1, max_size=3)
SEEDS = st.integers(0, 2**16)


def quick(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
