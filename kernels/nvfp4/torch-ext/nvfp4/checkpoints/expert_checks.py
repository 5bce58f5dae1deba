"""What both forms of stored experts must meet."""

from collections.abc import Iterable, Sequence

import torch

from .._runtime import check_integer
from ..layouts import BLOCK
from .arrangement import LINEAR
from .declarations import Declared, read_declarations
from .stored import Found, Stored


def checked_shard(shard: range | None, count: int | None) -> range:
    if shard is None:
        return range(count or 0)
    if not isinstance(shard, range):
        raise TypeError(f"shard must be a range, got {shard!r}")
    if shard.step != 1 or not 0 <= shard.start <= shard.stop:
        raise ValueError(f"shard must rise in steps of 1 from 0 or above, got {shard}")
    if count is not None and shard.stop > count:
        raise ValueError(f"shard must lie within the {count} experts, got {shard}")
    return shard


def place_in_stack(name: str, held: int, shard: range | None, count: int | None) -> tuple[int, range, int]:
    """The whole count, the shard, and the id of the first in a stack: of all, or given `count`, of just the shard."""
    if count is not None:
        check_integer("num_experts", count, 1)
    total = held if count is None else count
    shard = checked_shard(shard, total)
    if held not in (total, len(shard)):
        raise ValueError(f"{name} must hold {' or '.join(map(str, sorted({len(shard), total})))} experts, got {held}")
    return total, shard, 0 if held == total else shard.start


def declared_shape(found: Found, name: str) -> tuple[int, ...] | None:
    """It also refuses what else is declared, and cannot be honoured."""
    declared = read_declarations(found, name, Declared())
    if declared.layout not in (None, LINEAR) or declared.high_nibble_first:
        raise ValueError(f"{name} is declared to have tiled scales or swapped nibbles, which experts cannot have")
    return declared.shape


def refuse(keys: Iterable[str]) -> None:
    if faults := list(keys):
        raise ValueError(f"tensors hold {', '.join(faults[:8])}, which NVFP4Experts cannot honour")


def check_sizes(down: Stored, hidden: int, inner: int) -> None:
    if hidden % BLOCK or inner % BLOCK:
        raise ValueError(f"{down.key} must have sizes that are multiples of {BLOCK}, got H={hidden} and I={inner}")


def check_stored(stored: Stored, shape: tuple[int, ...], dtypes: Sequence[torch.dtype], origin: str) -> None:
    if stored.dtype not in dtypes:
        raise ValueError(f"{stored.key} must be {' or '.join(map(str, dtypes))}, got {stored.dtype}")
    if stored.shape != shape:
        raise ValueError(f"{stored.key} must have shape {list(shape)} to suit {origin}, got {list(stored.shape)}")
