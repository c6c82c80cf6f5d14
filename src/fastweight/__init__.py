"""Fast, exact linear-attention kernels for PyTorch.

The public names are those below, and those in the modules of `fastweight.compat`.
"""

from fastweight import distributed, nn, reference
from fastweight.integrations.fla import patch_fla
from fastweight.integrations.transformers import patch_transformers
from fastweight.ops.delta import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from fastweight.ops.diagonal import (
    chunk_gla,
    chunk_gsa,
    chunk_rwkv6,
    fused_recurrent_gla,
    fused_recurrent_gsa,
    fused_recurrent_rwkv6,
)
from fastweight.ops.layer import causal_conv1d, rms_norm_gated
from fastweight.ops.mixer import gated_delta_mixer
from fastweight.ops.pool import StatePool
from fastweight.ops.pooled_mixer import serve_gated_delta_mixer
from fastweight.ops.serving import (
    commit_gated_delta_rule,
    fused_recurrent_gated_delta_rule_update,
    verify_gated_delta_rule,
)
from fastweight.runtime.settings import batch_invariant, use_backend

__all__ = [
    "StatePool",
    "batch_invariant",
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_gsa",
    "chunk_kda",
    "chunk_rwkv6",
    "commit_gated_delta_rule",
    "distributed",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_update",
    "fused_recurrent_gla",
    "fused_recurrent_gsa",
    "fused_recurrent_kda",
    "fused_recurrent_rwkv6",
    "gated_delta_mixer",
    "nn",
    "patch_fla",
    "patch_transformers",
    "reference",
    "rms_norm_gated",
    "serve_gated_delta_mixer",
    "use_backend",
    "verify_gated_delta_rule",
]
__version__ = "0.1.0"
