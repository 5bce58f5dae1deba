"""The Gluon kernels read codes and scales in whole words: which operands allow that."""

import torch

from .._runtime import Operand, Strided, is_aligned
from ..layouts import Matrix
from ..quantization.decoder import Source


def fault_of_weights(weights: Matrix) -> str | None:
    codes, scales, depth = weights.data, weights.scales, weights.depth
    if depth == 0:
        return "K is 0"
    if not is_aligned(codes, 0):
        return "the weights' codes do not start on a multiple of 16 bytes"
    if not is_aligned(scales, 0):
        return "the weights' scales do not start on a multiple of 16 bytes"
    if codes.stride(0) % 8 or not depth // 2 <= codes.stride(0) < 2**34:
        return f"the weights' rows are {codes.stride(0)} bytes apart, not a multiple of 8 from {depth // 2} to 2^34"
    return None


def has_aligned_rows(matrix: Operand) -> bool:
    """As TMA and cuBLAS need them."""
    stride = matrix.stride(0)
    return is_aligned(matrix, 0) and stride * matrix.element_size() % 16 == 0 and stride >= matrix.shape[1]


def is_direct(x: Matrix) -> bool:
    """Whether the products themselves can read these activations."""
    if x.scales is None:
        return has_aligned_rows(x.data)
    return is_aligned(x.data, 0) and is_aligned(x.scales, 0) and x.data.stride(0) % 8 == 0


def alignment_of_codes(*matrices: Matrix) -> int:
    """In bytes, of the starts and ends of their rows."""
    packed = (matrix.data for matrix in matrices if matrix.scales is not None)
    return 8 if any(codes.shape[1] % 16 or codes.stride(0) % 16 for codes in packed) else 16


def in_words(matrix: Matrix) -> Source:
    if matrix.scales is None:
        return Source(Strided(matrix.data, matrix.data.strides[:1]), None)
    codes = matrix.data.view(torch.int32)
    return Source(Strided(codes, codes.strides[:1]), matrix.scales.view(torch.int32))
