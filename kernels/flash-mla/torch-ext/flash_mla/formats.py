"""What the gradients and variable-length attention take."""

import torch
from torch import Tensor

PLAIN_DTYPES = (torch.bfloat16, torch.float16)


def packed(grad: Tensor) -> Tensor:
    """Contiguous and aligned to 16 bytes. Autograd may hand over any strides and any address."""
    is_packed = grad.is_contiguous() and grad.data_ptr() % 16 == 0
    return grad if is_packed else grad.clone(memory_format=torch.contiguous_format)
