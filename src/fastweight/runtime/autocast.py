"""Taking part in `torch.autocast`."""

import torch
from torch import Tensor

from fastweight.runtime.buffer import is_tensor

_CAST = (torch.bfloat16, torch.float16, torch.float32)


def autocast_operands(*operands: Tensor) -> tuple[Tensor, ...]:
    """Cast as autocast would for a matmul, which leaves fp64 alone. The first must be a tensor."""
    kind = operands[0].device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return operands
    dtype = torch.get_autocast_dtype(kind)
    return tuple(x.to(dtype) if is_tensor(x) and x.dtype in _CAST else x for x in operands)
