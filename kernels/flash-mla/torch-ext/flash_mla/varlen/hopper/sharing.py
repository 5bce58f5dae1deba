"""How the host shares a call among the multiprocessors. It cannot read the lengths, so it goes by their means."""

from typing import NamedTuple

import torch

from ..._runtime import Device, cdiv, next_power_of_2
from ..calls import Call
from .merge import MOST_PARTS
from .protocol import ROWS
from .variants import Variant

# Starting an item, and writing and merging its results, takes about as long as meeting this many rows.
_ITEM_ROWS = 512
# Each multiprocessor gets a further item only for so many rows, and at most so many items.
_WAVE_ROWS, _MOST_WAVES = 2048, 4
_MOST_PARTIAL_BYTES = 56 << 20


class Sharing(NamedTuple):
    units: int  # the heads of the own side, or its packs of heads
    parts: int  # into which every tile's loop is cut
    is_queued: bool  # whether there are likely to be more items than programs


def choose_pack(call: Call) -> int:
    """A KV head's query heads share a tile where sequences are too short to fill their own."""
    queries, group = _mean_lengths(call)[0], call.q.shape[1] // call.k.shape[1]
    if group == 1 or queries >= 8 * ROWS.value:
        return 1
    pack, rows = min(next_power_of_2(group), ROWS.value), 2 * ROWS.value
    return pack if cdiv(queries * pack, rows) * cdiv(group, pack) < cdiv(queries, rows) * group else 1


def has_short_loops(call: Call) -> bool:
    """Whether so much of a step of 128 keys would be hidden that steps of 64 are faster."""
    queries, keys = _mean_lengths(call)
    return keys <= 64 or (call.causal and keys <= 512 and 2 * queries > keys)


def share(call: Call, variant: Variant, device: Device) -> Sharing:
    """Loops are cut up where there are too few to keep every multiprocessor busy to the end."""
    (queries, keys), programs = _mean_lengths(call), device.multiprocessors
    kv_heads, group = call.k.shape[1], call.q.shape[1] // call.k.shape[1]
    units = kv_heads if variant.of_keys else kv_heads * cdiv(group, variant.pack)
    tiles = (call.q_offsets.shape[0] - 1) * cdiv(keys if variant.of_keys else queries, variant.span) * units
    longest = queries * group if variant.of_keys else keys
    parts = 1
    if longest >= 2 * _ITEM_ROWS and 0 < tiles <= _MOST_WAVES * programs // 2:
        # A triangle's loops are half as long on average, and its short ones fill the gaps that its long ones leave.
        is_triangle = call.causal and 2 * queries > keys
        rows = tiles * longest // (2 if is_triangle else 1)
        waves = min(max(rows // (programs * _WAVE_ROWS), 1) * (2 if is_triangle else 1), _MOST_WAVES)
        if variant.of_keys:
            part_bytes = call.k.shape[0] * kv_heads * (variant.key_dim + variant.value_dim)
        else:
            part_bytes = call.q.shape[0] * call.q.shape[1] * max(variant.key_dim, variant.value_dim)
        affordable = _MOST_PARTIAL_BYTES // (part_bytes * torch.float32.itemsize)
        cut = max(min(waves * programs // tiles, longest // _ITEM_ROWS, affordable, MOST_PARTS.value), 1)

        def duration(parts: int) -> int:
            item = longest // parts + (_ITEM_ROWS if parts > 1 else 0)
            if is_triangle:
                return max(item, (rows + tiles * (parts - 1) * _ITEM_ROWS) // programs)
            return cdiv(tiles * parts, programs) * item

        parts = cut if cut > 1 and duration(cut) < duration(1) else 1
    return Sharing(units, parts, tiles * parts > programs)


def _mean_lengths(call: Call) -> tuple[int, int]:
    batch = max(call.q_offsets.shape[0] - 1, 1)
    return cdiv(call.q.shape[0], batch), cdiv(call.k.shape[0], batch)
