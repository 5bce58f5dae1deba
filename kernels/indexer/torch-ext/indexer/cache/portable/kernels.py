# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""Quantising keys into a cache, and copying requests out of one."""

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ..pages import Pages, key_bytes


@triton.jit
def write_keys(
    keys: Strided, cache: Pages, slots: Strided, count: tl.tensor, SCALING: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    own_slots = tl.load(address(slots, (tokens,)), tokens < count, -1)
    channels = address(keys, (tokens,))[:, None] + tl.arange(0, 128)[None, :]
    codes, scale_bits = _quantize(tl.load(channels, (tokens < count)[:, None], 0.0).to(tl.float32), SCALING)
    pages = own_slots // cache.size
    is_kept = ((own_slots >= 0) & (pages < cache.total))[:, None]
    code_bytes, scale_bytes = key_bytes(cache, pages, own_slots - pages * cache.size)
    tl.store(code_bytes, codes, is_kept)
    tl.store(scale_bytes, (scale_bits[:, None] >> (8 * tl.arange(0, 4))[None, :]).to(tl.uint8), is_kept)


@triton.jit
def _quantize(keys: tl.tensor, SCALING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The codes of float32 [keys, 128], and the bits of each key's scale."""
    # Magnitudes order as their bits do, and a NaN then wins the maximum.
    largest = tl.max(keys.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1)
    is_finite = largest < 0x7F800000
    absmax = tl.maximum(tl.where(is_finite, largest, 0).to(tl.float32, bitcast=True), 1e-4)
    # Plain division is approximate in Triton.
    scale_bits = tl.div_rn(absmax, tl.full(absmax.shape, 448.0, tl.float32)).to(tl.int32, bitcast=True)
    if SCALING == "power of two":
        scale_bits = (scale_bits + 0x7FFFFF) & 0x7F800000
    scales = scale_bits.to(tl.float32, bitcast=True)
    keys = tl.where(is_finite[:, None], keys, 0.0)
    if SCALING == "quotient":
        scaled = tl.div_rn(keys, tl.broadcast_to(scales[:, None], keys.shape))
    else:
        scaled = keys * tl.div_rn(tl.full(scales.shape, 1.0, tl.float32), scales)[:, None]
    codes = tl.where(is_finite[:, None], _to_e4m3(scaled), 0x7F).to(tl.uint8)
    return codes, tl.where(is_finite, scale_bits, 0x7FC00000)


@triton.jit
def _to_e4m3(x: tl.tensor) -> tl.tensor:
    """To the nearest even code, saturating. By bits, since GPUs before sm_89 have no such type."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    rounded = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    # Near 2^14, float32 is spaced as e4m3's subnormals are, so this sum rounds to one of them.
    tiny = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    return tl.where(size < 0.015625, tiny, rounded - 8 * (127 - 7)) | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)


@triton.jit
def gather_keys(
    cache: Pages,
    codes: Strided,
    scales: Strided,
    table: Strided,
    bounds: Strided,
    requests: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    owners = _owners(bounds, requests, rows)
    start, end = tl.load(address(bounds, (owners,))), tl.load(address(bounds, (owners + 1,)))
    is_owned = (start <= rows) & (rows < end) & (rows < count)
    # A very negative start makes this wrap around.
    positions = rows - start
    entries = positions // cache.size
    pages = tl.load(address(table, (owners, entries)), is_owned & (positions >= 0) & (entries < width), -1)
    is_found = ((pages >= 0) & (pages < cache.total))[:, None]
    code_bytes, scale_bytes = key_bytes(cache, pages, positions - entries * cache.size)
    found_codes, found_scales = tl.load(code_bytes, is_found, 0), tl.load(scale_bytes, is_found, 0)
    tl.store(address(codes, (rows,))[:, None] + tl.arange(0, 128)[None, :], found_codes, is_owned[:, None])
    tl.store(address(scales, (rows,))[:, None] + tl.arange(0, 4)[None, :], found_scales, is_owned[:, None])


@triton.jit
def _owners(bounds: Strided, requests: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The last request that starts at or before each row, or else the first, by bisection."""
    owners, candidates = tl.zeros_like(rows), requests
    while candidates > 1:
        step = candidates // 2
        owners = tl.where(tl.load(address(bounds, (owners + step,))) <= rows, owners + step, owners)
        candidates -= step
    return owners
