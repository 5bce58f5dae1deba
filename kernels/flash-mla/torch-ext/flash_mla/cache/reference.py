"""The cache functions in plain torch, which the package's `reference` exports."""

import math

import torch
from torch import Tensor

from .formats import FORMATS, Format
from .recognition import new_format, stored_format

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E4M3_NAN = 0x7F


def quantize_k_cache(k: Tensor, *, kv_format: str | None = None) -> Tensor:
    blocks, page_size, _, head_dim = k.shape
    kv_format = new_format("k's last dimension", head_dim, kv_format)
    cache = k.new_zeros((blocks, page_size, 1, FORMATS[kv_format].token_bytes), dtype=torch.uint8)
    append_k_cache(cache, k.flatten(0, 1), torch.arange(blocks * page_size, device=k.device), kv_format=kv_format)
    return cache


def append_k_cache(k_cache: Tensor, k: Tensor, slots: Tensor, *, kv_format: str | None = None) -> None:
    page_size, key_format = k_cache.shape[1], FORMATS[stored_format(k_cache, kv_format)]
    inside = (slots >= 0) & (slots < len(k_cache) * page_size)
    keys, slots = k[inside, 0], slots[inside].long()
    groups = keys[:, : key_format.codes].double().unflatten(1, (-1, key_format.group))
    codes, scales = _to_e2m1(groups) if key_format.code_bits == 4 else _to_e4m3(groups)
    if key_format.scale_type == "float32":
        scales = _powers_of_two(scales).float().view(torch.uint8)
    if key_format.scales_transposed:
        scales = scales.unflatten(1, (8, 4)).mT.flatten(1)
    scales = torch.nn.functional.pad(scales, (0, key_format.scale_bytes - scales.shape[1]))
    rope = keys[:, key_format.codes :]
    rope = rope.contiguous().view(torch.uint8) if key_format.rope_bits == 16 else _e4m3_bytes(rope, rope.isfinite())
    for place, field in zip(fields(k_cache, key_format), (codes, scales, rope), strict=True):
        place[slots // page_size, slots % page_size] = field


def dequantize_k_cache(k_cache: Tensor, *, kv_format: str | None = None) -> Tensor:
    blocks, page_size = k_cache.shape[:2]
    slots = torch.arange(blocks * page_size, device=k_cache.device)
    keys = read_slots(k_cache, FORMATS[stored_format(k_cache, kv_format)], slots)
    return keys.view(blocks, page_size, 1, keys.shape[1])


def read_slots(cache: Tensor, key_format: Format | None, slots: Tensor) -> Tensor:
    """Keys [slots, d]. A 16-bit cache has no format."""
    page_size = cache.shape[1]
    if key_format is None:
        return cache[slots // page_size, slots % page_size, 0]
    codes, scales, rope = (field[slots // page_size, slots % page_size] for field in fields(cache, key_format))
    if key_format.scales_transposed:
        scales = scales.unflatten(1, (4, 8)).mT.flatten(1)
    if key_format.scale_type == "e8m0":
        scales = _powers_of_two(scales[:, : key_format.codes // key_format.group]).float()
    else:
        scales = scales.view(torch.float32) if key_format.scale_type == "float32" else _from_e4m3(scales)
    groups = (_from_e2m1(codes) if key_format.code_bits == 4 else _from_e4m3(codes)).unflatten(1, (scales.shape[1], -1))
    rope = rope.view(torch.bfloat16) if key_format.rope_bits == 16 else _from_e4m3(rope).bfloat16()
    # Decode is defined on this product in float32, rounded to bfloat16.
    return torch.cat([(groups * scales[:, :, None]).flatten(1).bfloat16(), rope], dim=1)


def fields(cache: Tensor, key_format: Format) -> tuple[Tensor, Tensor, Tensor]:
    """Byte views [blocks, page_size, bytes] of the codes, the scales and the RoPE values."""
    records = cache.view(torch.uint8)[:, :, 0]
    scales = records.narrow(2, key_format.scales_start, key_format.scale_bytes)
    if key_format.scales_apart:
        page_size, widths = records.shape[1], (key_format.record_bytes, key_format.scale_bytes)
        parts = records.flatten(1).split([page_size * width for width in widths], dim=1)
        records, scales = (part.unflatten(1, (page_size, width)) for part, width in zip(parts, widths, strict=True))
    codes = records[..., : key_format.codes * key_format.code_bits // 8]
    return codes, scales, records.narrow(2, key_format.rope_start, 8 * key_format.rope_bits)


def _to_e4m3(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and e8m0 scales."""
    finite = groups.isfinite().all(dim=2)
    # frexp is exact where a GPU's log2, and its division by a constant, are not.
    mantissas, exponents = torch.frexp(groups.abs().amax(dim=2))
    exponents = torch.where(mantissas == 0, -13, exponents - 9 + (mantissas > 448 / 512).int()).clamp(min=-13)
    scales = torch.where(finite, exponents + 127, 255).to(torch.uint8)
    return _e4m3_bytes(groups / _powers_of_two(scales)[:, :, None], finite[:, :, None]).flatten(1), scales


def _to_e2m1(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Packed codes, and e4m3 scales."""
    finite = groups.isfinite().all(dim=2)
    scales = _e4m3_bytes((groups.abs().amax(dim=2) / 6).clamp(min=2**-9), finite)
    sizes, values = groups.abs() / _from_e4m3(scales)[:, :, None], groups.new_tensor(_E2M1)
    midpoints = (values[:-1] + values[1:]) / 2
    lower, upper = (torch.bucketize(sizes.contiguous(), midpoints, right=right) for right in (False, True))
    codes = ((torch.where(lower % 2 == 0, lower, upper) + 8 * groups.signbit()) * finite[:, :, None]).flatten(1)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), scales


def _e4m3_bytes(values: Tensor, finite: Tensor) -> Tensor:
    codes = values.float().clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes.masked_fill(~finite, _E4M3_NAN)


def _from_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def _from_e2m1(packed: Tensor) -> Tensor:
    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32, device=packed.device)
    return table[torch.stack([packed % 16, packed // 16], dim=2).flatten(1).int()]


def _powers_of_two(e8m0: Tensor) -> Tensor:
    table = [2.0 ** (byte - 127) for byte in range(255)] + [math.nan]
    return torch.tensor(table, dtype=torch.float64, device=e8m0.device)[e8m0.long()]
