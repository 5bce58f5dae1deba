"""Hostile inputs for sparse MLA: invalid indices, odd lengths, strides, and NaN wherever nothing should look."""

import math
from typing import Literal

import torch
from torch import Tensor

INT32_MIN, INT32_MAX = -(1 << 31), (1 << 31) - 1

Lengths = Literal["ragged", "short", "skewed", "zero"] | None
Scales = Literal["powers", "arbitrary", "mixed"]

# Larger caches repeat pages of a pool this size, in random order, which spares time and memory.
POOL_TOKENS = 16384
# No valid index names a multiple of this, so that slot 0 and others all through the cache always hold NaN.
_POISON_PERIOD = 7


def pick(values: list[int], shape: tuple[int, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)[torch.randint(len(values), shape)]


def make_lengths(kind: Lengths, count: int, topk: int) -> Tensor | None:
    if kind is None:
        return None
    if kind == "zero":
        return torch.zeros(count, dtype=torch.int32)
    if kind == "ragged":
        edges = [topk + 1, 65, -1, 64, 0, 1, topk, 63, 128, INT32_MAX, INT32_MIN]
        lengths = torch.randint(topk + 1, (count,), dtype=torch.int32)
        lengths[1::2] = torch.tensor(edges, dtype=torch.int32)[torch.arange(count // 2) % len(edges)]
        return lengths
    lengths = pick([0, 0, 0, 1, 17, 63, 64], (count,))
    if kind == "skewed":
        lengths[count // 3 :: 50] = topk
    return lengths


def make_indices(
    shape: tuple[int, int, int], capacity: int, lengths: Tensor | None, invalid: bool, ascending: bool
) -> tuple[Tensor, Tensor]:
    """Indices [requests, tokens, topk] with repeats, and which of the `capacity` slots they attend to."""
    requests, tokens, topk = shape
    indices = torch.randint(max(capacity, 1), shape, dtype=torch.int32)
    indices = (indices + (indices % _POISON_PERIOD == 0).int()).clamp_(max=capacity - 1)
    if ascending:
        indices = indices.sort().values
    positions = torch.arange(topk)
    if invalid:
        # A row is sprinkled with invalid entries, free of them, led by a long run of them, or nothing else.
        kinds = pick([0, 0, 1, 1, 1, 2, 3], (requests * tokens,))
        kinds[:4] = torch.arange(4)[: len(kinds)]
        kinds = kinds.view(requests, tokens, 1)
        spoiled = (kinds == 0) & (torch.rand(shape) < 0.2) | (kinds == 2) & (positions < topk * 2 // 3) | (kinds == 3)
        outside = [-1, -1, -2, -123456, INT32_MIN, capacity, capacity + 1, 2147480000, INT32_MAX]
        indices = torch.where(spoiled, pick(outside, shape), indices)
    attended = (indices >= 0) & (indices < capacity)
    if lengths is not None:
        kept = positions < lengths[:, None, None]
        indices = torch.where(kept | ~attended, indices, indices - indices % _POISON_PERIOD)
        attended &= kept
    used = torch.zeros(capacity, dtype=torch.bool)
    used[indices[attended].long()] = True
    return indices, used


def make_sink(heads: int, topk: int) -> Tensor:
    """Finite sinks lie near a typical `lse`, where they matter most."""
    sink = torch.randn(heads) + math.log(topk + 1)
    sink[1::5], sink[2::5] = -math.inf, math.inf
    return sink


def make_keys(count: int, head_dim: int, rising: bool) -> Tensor:
    """float32 [count, head_dim]. With `rising`, the last channel grows steadily from slot to slot."""
    keys = torch.randn(count, head_dim) / 10
    if rising:
        keys[:, -1] = torch.linspace(0.05, 0.35, count)
    return keys


def make_kv(used: Tensor, head_dim: int, dtype: torch.dtype, rising: bool) -> Tensor:
    kv = make_keys(min(len(used), POOL_TOKENS), head_dim, rising).to(dtype)
    if len(used) > POOL_TOKENS:
        kv = kv.index_select(0, torch.randint(POOL_TOKENS, used.shape))
    return kv.masked_fill_(~used[:, None], math.nan).unsqueeze(1)


def make_cache(used: Tensor, head_dim: int, scales: Scales, unit: float, rising: bool, misalignment: int) -> Tensor:
    """A cache of keys `unit` times the usual size, with padded blocks. `used` is [blocks, page_size].

    Every other byte is 0xFF, which is NaN as e4m3, e8m0, bfloat16 and float32 alike.
    """
    blocks, page_size = used.shape
    pool_blocks = min(blocks, POOL_TOKENS // page_size)
    keys = make_keys(pool_blocks * page_size, head_dim, rising).view(pool_blocks, page_size, head_dim)
    token_bytes = 656 if head_dim == 576 else 584
    stride = (page_size + 1) * 656 if head_dim == 576 else -(-page_size * 584 // 576) * 576
    pool = _encode_pages(keys, scales, unit)
    pool = torch.nn.functional.pad(pool, (0, stride + misalignment - pool.shape[1]), value=0xFF)

    order = torch.arange(blocks) if blocks == pool_blocks else torch.randint(pool_blocks, (blocks,))
    storage = torch.empty(misalignment + blocks * pool.shape[1], dtype=torch.uint8)
    pages = storage[misalignment:].view(blocks, pool.shape[1])
    torch.index_select(pool, 0, order, out=pages)
    start = 0
    for width in (656,) if head_dim == 576 else (576, 8):
        field = pages[:, start : start + page_size * width].unflatten(1, (page_size, width))
        field.masked_fill_(~used[:, :, None], 0xFF)
        start += page_size * width
    return pages[:, :start].unflatten(1, (page_size, 1, token_bytes))


def _encode_pages(keys: Tensor, kind: Scales, unit: float) -> Tensor:
    """The bytes [blocks, page_size * token_bytes] of float32 keys [blocks, page_size, head_dim]."""
    is_v32 = keys.shape[2] == 576
    groups = keys[..., :-64].unflatten(2, (4, 128) if is_v32 else (7, 64))
    tight = groups.abs().amax(dim=3) / 448
    exponents = torch.frexp(tight).exponent
    if kind == "mixed":
        # A scale far too large for its group leaves codes that are subnormal or zero.
        exponents = exponents + pick([0, 0, 1, 5, 13, 16], tight.shape)
    scales = ((exponents + 127) << 23).view(torch.float32)
    if kind != "powers" and is_v32:
        scales = torch.where(torch.rand_like(tight) < (0.5 if kind == "mixed" else 1.0), tight, scales)
    codes = (groups / scales[..., None]).clamp(-448, 448).flatten(2).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = scales * unit
    if kind == "mixed":
        scales = scales * (torch.rand_like(tight) > 0.02)
    rope = (keys[..., -64:] * unit).bfloat16().view(torch.uint8)
    if is_v32:
        return torch.cat([codes, scales.view(torch.uint8), rope], dim=2).flatten(1)
    scale_bytes = torch.nn.functional.pad(scales.view(torch.int32) >> 23, (0, 1), value=0xFF).to(torch.uint8)
    return torch.cat([torch.cat([codes, rope], dim=2).flatten(1), scale_bytes.flatten(1)], dim=1)


def sliced_from_larger(tensor: Tensor, margin: int) -> Tensor:
    """The same values, cut from a larger buffer: `margin` elements around each row, one around other dimensions.

    The rest holds NaN, or for indices slot 0, which holds NaN.
    """
    sizes = [size + 2 for size in tensor.shape[:-1]] + [tensor.shape[-1] + 2 * margin]
    buffer = tensor.new_full(sizes, math.nan if tensor.is_floating_point() else 0)
    inner = buffer[(slice(1, -1),) * (tensor.ndim - 1)].narrow(-1, margin, tensor.shape[-1])
    return inner.copy_(tensor)
