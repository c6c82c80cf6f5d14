"""Taking part in `torch.autocast`."""

import torch
from torch import Tensor

_CAST = (torch.bfloat16, torch.float16, torch.float32)


def autocast_operands(*operands: Tensor) -> tuple[Tensor, ...]:
    """Cast as autocast would for a matmul, which leaves fp64 alone. The first must be a tensor."""
    kind = operands[0].device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return operands
    dtype = torch.get_autocast_dtype(kind)
    return tuple(x.to(dtype) if isinstance(x, Tensor) and x.dtype in _CAST else x for x in operands)
