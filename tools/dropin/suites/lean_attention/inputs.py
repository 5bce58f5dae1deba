"""Drawing decode attention's inputs. Whatever a call should not read holds NaN."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ...parity import bits

# "interleaved" keeps each slot's keys and values side by side in one pool; "mla" makes the values a view of the keys;
# "by-head" keeps each head's slots together, as a cache that grows by `torch.cat` does.
Layout = Literal["contiguous", "strided", "unaligned", "interleaved", "mla", "by-head"]

# Elements after each row. Sixteen keep even FP8 rows aligned to 16 bytes.
_MARGINS = {"strided": 16, "unaligned": 3}
_UNUSED_INDICES = 5


def nans(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    bits(tensor).fill_(bits(torch.tensor([torch.nan], device="cpu").to(dtype)).item())
    return tensor


def nan_rows(rows: int, heads: int, channels: int, dtype: torch.dtype, layout: Layout) -> Tensor:
    margin = _MARGINS.get(layout, 0)
    return nans(rows, heads + bool(margin), channels + margin, dtype=dtype)[:, :heads, :channels]


def make_page_table(lengths: Tensor, capacity: int, slots: int, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """`kv_indptr`, `kv_indices` and the slots in use. Indices that no request owns name a slot that none uses."""
    pages = torch.randperm(slots // page_size)[: capacity // page_size + 1]
    order = (pages[:, None] * page_size + torch.arange(page_size)).flatten()
    used = order[: int(lengths.sum())]
    indices = order[-1].repeat(capacity + 2 * _UNUSED_INDICES)
    indices[_UNUSED_INDICES : _UNUSED_INDICES + len(used)] = used
    return (torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]) + _UNUSED_INDICES).int(), indices, used


def make_pools(
    slots: int, kv_heads: int, key_size: int, value_size: int, dtype: torch.dtype, layout: Layout
) -> tuple[Tensor, Tensor]:
    if layout == "interleaved":
        keys, values = nans(slots, kv_heads, key_size + value_size, dtype=dtype).split([key_size, value_size], 2)
        return keys, values
    if layout == "by-head":
        keys, values = (nans(kv_heads, slots, size, dtype=dtype).transpose(0, 1) for size in (key_size, value_size))
        return keys, values
    keys = nan_rows(slots, kv_heads, key_size, dtype, layout)
    return keys, keys[..., :value_size] if layout == "mla" else nan_rows(slots, kv_heads, value_size, dtype, layout)


def fill_slots(pool: Tensor, used: Tensor, rising: bool = False) -> float:
    """Draw normal values into the used slots and return their scale, which spreads FP8 over its whole range.

    With `rising`, the last channel climbs from -4 to 4 along the tokens.
    """
    values = torch.randn(len(used), *pool.shape[1:]).clamp_(-4, 4)
    if rising:
        values[..., -1] = torch.linspace(-4, 4, len(used))[:, None]
    scale = 4 / torch.finfo(pool.dtype).max if pool.element_size() == 1 else 1.0
    bits(pool)[used] = bits(values.div_(scale).to(pool.dtype))
    return scale


def split_k_buffers(out_shape: Sequence[int], splits: int, spare_rows: int = 0) -> dict[str, Any]:
    batch, heads, value_size = out_shape
    return {
        "attn_logits": nans(batch + spare_rows, heads, splits, value_size),
        "attn_lse": nans(batch + spare_rows, heads, splits),
        "num_kv_splits": torch.full((batch + spare_rows,), splits, dtype=torch.int32),
        "max_kv_splits": splits,
    }


def lean_buffers(programs: int, value_size: int) -> dict[str, Any]:
    return {
        "enable_lean": True,
        "lean_Mp": nans(programs, 16),
        "lean_Lp": nans(programs, 16),
        "lean_Op": nans(programs, 16, value_size),
        "lean_locks": torch.zeros(programs, dtype=torch.int32),
    }
