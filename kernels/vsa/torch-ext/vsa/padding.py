"""Moving tokens into padded blocks and back."""

from torch import Tensor


def pad(tokens: Tensor, dim: int, slots: Tensor, length: int) -> Tensor:
    """Put token t in slot `slots[t]` of `length` zeroed slots."""
    shape = list(tokens.shape)
    shape[dim] = length
    return tokens.new_zeros(shape).index_copy_(dim, slots, tokens)


def unpad(padded: Tensor, dim: int, slots: Tensor) -> Tensor:
    """The gradient is deterministic in every slot that holds one token, since its atomics add once, to zero."""
    return padded.index_select(dim, slots)
