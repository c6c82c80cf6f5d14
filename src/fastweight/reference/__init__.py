"""Token-by-token definitions of the operators. Slow, plain and differentiable by autograd.

They compute in the dtype of `v`, so pass fp64 tensors to get the values that tests are held to.
"""

from fastweight.reference.diagonal import gla, gsa, rwkv6
from fastweight.reference.gated_delta import gated_delta_rule

__all__ = ["gated_delta_rule", "gla", "gsa", "rwkv6"]
