"""Fast, exact linear-attention kernels for PyTorch.

The public names are those below, `fastweight.reference` and the modules of `fastweight.compat`.
"""

from fastweight import reference
from fastweight.ops.gated_delta import chunk_gated_delta_rule
from fastweight.ops.recurrent import fused_recurrent_gated_delta_rule, fused_recurrent_kda
from fastweight.ops.serving import (
    commit_gated_delta_rule,
    fused_recurrent_gated_delta_rule_update,
    verify_gated_delta_rule,
)
from fastweight.runtime.backends import use_backend
from fastweight.runtime.invariance import batch_invariant

__all__ = [
    "batch_invariant",
    "chunk_gated_delta_rule",
    "commit_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_update",
    "fused_recurrent_kda",
    "reference",
    "use_backend",
    "verify_gated_delta_rule",
]
__version__ = "0.1.0"
