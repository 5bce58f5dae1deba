"""The same values at other strides."""

import torch

from dropin.parity import bits

# Strides that differ by a multiple of this are equally aligned, and so take the same path and binary.
_ALIGNMENT = 256


def spaced(tensor, dims):
    """With a gap of all-ones bits, which is NaN or -1, after each step along these dimensions."""
    shape = [2 * size if dim in dims else size for dim, size in enumerate(tensor.shape)]
    wide = tensor.new_empty(shape)
    wide.view(torch.uint8).fill_(0xFF)
    view = wide[tuple(slice(None, None, 2 if dim in dims else 1) for dim in range(tensor.ndim))]
    bits(view).copy_(bits(tensor))
    return view


def stretched(tensor, dim):
    """With the last step along `dim` past 2^31 elements. Given three steps, the stride itself still fits 32 bits."""
    strides = list(tensor.stride())
    strides[dim] += -(-(2**31) // ((tensor.shape[dim] - 1) * _ALIGNMENT)) * _ALIGNMENT
    view = tensor.new_empty_strided(tensor.shape, strides)
    bits(view).copy_(bits(tensor))
    return view
