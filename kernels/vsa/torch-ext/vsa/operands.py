"""Checks of arguments, made from metadata alone."""

import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ._runtime import ANY_FLOAT, AnyTensor, UnsupportedError, check_integer, check_number, check_strided, is_tensor

BLOCKS = (64, 128, 256)
LARGEST_HEAD_SIZE = 128
_LARGEST_GATE = torch.finfo(torch.float32).max

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


class Blocks(NamedTuple):
    """The shape of a call's block map."""

    batch: int
    heads: int
    queries: int
    keys: int


def checked_triple(name: str, triple: Sequence[int], least: int = 1) -> tuple[int, int, int]:
    if not isinstance(triple, (tuple, list)):
        raise TypeError(f"{name} must be a tuple of three integers, got {triple!r}")
    if len(triple) != 3:
        raise ValueError(f"{name} must hold three integers, got {triple!r}")
    for extent in triple:
        if type(extent) is not int or extent < least:  # every call comes here, so the usual one is let through quickly
            check_integer(f"each of {name}", extent, least)
    return triple[0], triple[1], triple[2]


def checked_block(block_size: int | Sequence[int]) -> int:
    """The slots in a block, given as a tile's three extents, a cubic tile's edge or that number itself."""
    if isinstance(block_size, (tuple, list)):
        block = math.prod(checked_triple("block_size", block_size))
    elif isinstance(block_size, (int, numbers.Integral)):
        block = int(block_size) if block_size in BLOCKS else int(block_size) ** 3
    else:
        raise TypeError(f"block_size must be an integer or a tuple of three, got {block_size!r}")
    if block not in BLOCKS:
        error = UnsupportedError if block > 0 else ValueError
        raise error(f"block_size must describe 64, 128 or 256 slots, got {block_size!r}")
    return int(block)


def checked_sizes(name: str, sizes: AnyTensor, blocks: int | str, device: torch.device) -> AnyTensor:
    """`sizes` as the kernels read it. This costs nothing if it is contiguous int32 on `device`."""
    check_strided(name, sizes, (blocks,), INTEGERS, lacking=ANY_FLOAT)
    return sizes.to(device, torch.int32).contiguous()


def count_blocks(name: str, length: int, block: int) -> int:
    if length % block:
        raise ValueError(f"{name} must have a length that is a multiple of the block's {block} slots, got {length}")
    return length // block


def check_qkv(q: AnyTensor, k: AnyTensor, v: AnyTensor, dimensions: Sequence[str]) -> None:
    """Require that they differ in no more than q's "length"."""
    check_strided("q", q, dimensions, HALVES, lacking=ANY_FLOAT)
    if not 1 <= q.shape[-1] <= LARGEST_HEAD_SIZE:
        error = UnsupportedError if q.shape[-1] else ValueError
        raise error(f"q must have a head size from 1 to {LARGEST_HEAD_SIZE}, got {q.shape[-1]}")
    shape: list[int | str] = list(q.shape)
    shape[dimensions.index("length")] = "length"
    check_strided("k", k, shape, (q.dtype,), q.device, ANY_FLOAT)
    check_strided("v", v, k.shape, (q.dtype,), q.device, ANY_FLOAT)


def checked_blocks(q: AnyTensor, k: AnyTensor, v: AnyTensor, block: int, bshd: bool) -> Blocks:
    heads, length = (2, 1) if bshd else (1, 2)
    check_qkv(q, k, v, ("batch", "length", "heads", "d") if bshd else ("batch", "heads", "length", "d"))
    queries, keys = count_blocks("q", q.shape[length], block), count_blocks("k", k.shape[length], block)
    return Blocks(q.shape[0], q.shape[heads], queries, keys)


def checked_gate(name: str, gate: AnyTensor, factor: float, q: AnyTensor) -> tuple[AnyTensor, float]:
    """A tensor or None, and the factor that serves where it is None. A number takes that factor's place."""
    if is_tensor(gate):
        if gate.shape != q.shape and _broadcasts(gate.shape, q.shape):
            raise UnsupportedError(f"{name} must have q's shape, {list(q.shape)}, got {list(gate.shape)}")
        check_strided(name, gate, q.shape, (q.dtype, torch.float32), q.device, ANY_FLOAT)
    elif isinstance(gate, (float, int, numbers.Real)):
        check_number(name, gate)
        number = gate if isinstance(gate, int) else float(gate)  # an integer may be too large for any float
        if not -_LARGEST_GATE <= number <= _LARGEST_GATE:
            raise ValueError(f"{name} must be within float32's range, got {gate}")
        return None, float(number)
    elif gate is not None:
        raise TypeError(f"{name} must be a tensor, a real number or None, got {gate!r}")
    return gate, factor


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) <= len(to) and all(size in (1, full) for size, full in zip(shape[::-1], to[::-1], strict=False))


def check_lists(
    names: tuple[str, str], indices: AnyTensor, counts: AnyTensor, rows: Sequence[int | str], device: torch.device
) -> None:
    """Require a list of key blocks, and its length, for each of `rows`."""
    check_strided(names[0], indices, (*rows, "width"), INTEGERS, device)
    check_strided(names[1], counts, indices.shape[:3], INTEGERS, device)
