"""Finding the experts of a mixture in a checkpoint, to be read one at a time.

Reading waits for no device. The caller checks the values of all at once, and reads an expert again to name a fault.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import torch

from .._runtime import check_integer
from ..layouts import BLOCK
from ..operands import CODE_DTYPES, SCALE_DTYPES
from .arrangement import looks_tiled
from .dialects import COMPRESSED_TENSORS, MODELOPT, read_factor, recognize, refuse_strangers
from .expert import Expert, Projection
from .expert_checks import check_sizes, check_stored, checked_shard, declared_shape, refuse
from .sources import Checkpoint, find, finder, keys_under
from .stacked_experts import STACKS, StackedExperts
from .stored import Stored
from .values import check_block_scales, check_positive

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MIXTRALS = ("w1", "w3", "w2")
_OF_AN_EXPERT = re.compile(r"(0|[1-9][0-9]*)\.([^.]+)\..+")


class StoredExperts(Protocol):
    count: int  # in the whole layer
    shard: range
    hidden: int
    inner: int
    gated: bool
    device: torch.device

    def read(self, expert: int, checks_values: bool = False) -> Expert: ...


def find_experts(checkpoint: Checkpoint, name: str, shard: range | None, count: int | None) -> StoredExperts:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {name!r}")
    if count is not None:
        check_integer("num_experts", count, 1)
    if shard is not None:
        checked_shard(shard, count)
    prefix = name and f"{name}."
    keys = keys_under(checkpoint, prefix)
    if STACKS[0] in keys:
        return StackedExperts(find(checkpoint, prefix), prefix, shard, count)
    return _SeparateExperts(checkpoint, prefix, keys, shard, count)


class _SeparateExperts:
    """A layer for each projection of each expert."""

    def __init__(
        self, checkpoint: Checkpoint, prefix: str, keys: Sequence[str], shard: range | None, count: int | None
    ) -> None:
        self._prefix = prefix
        self._keys: dict[tuple[int, str], list[str]] = defaultdict(list)
        for key in keys:
            if match := _OF_AN_EXPERT.fullmatch(key):
                self._keys[int(match[1]), match[2]].append(key)
        if not self._keys:
            found = [prefix + key for key in keys[:8]]
            raise ValueError(f"tensors hold no experts such as {prefix}0.up_proj or {prefix}0.w3, found {found}")
        ids, names = (set(each) for each in zip(*self._keys, strict=True))
        self._names = max(PROJECTIONS, _MIXTRALS, key=lambda naming: len(names.intersection(naming)))
        self.gated = self._names[0] in names
        routed = _routed_experts(checkpoint, prefix) if count is None and shard is None else 0
        self.count = count or max(max(ids) + 1, routed, 0 if shard is None else shard.stop)
        self.shard = checked_shard(shard, self.count)
        refuse(prefix + key for key in keys if self._is_stranger(key))
        if max(ids) >= self.count:
            raise ValueError(f"tensors hold {prefix}{max(ids)}.*, but num_experts is {count}")

        # An empty shard needs the sizes too.
        wanted = self.shard or range(min(ids), min(ids) + 1)
        for expert in wanted:
            for name in self._names[not self.gated :]:
                if (expert, name) not in self._keys:
                    raise ValueError(f"tensors hold no {prefix}{expert}.{name}, of a layer of {self.count} experts")
        self._find = finder(
            checkpoint, prefix, {key for (expert, _), held in self._keys.items() if expert in wanted for key in held}
        )
        down, scales, *_ = self._layer(wanted[0], self._names[2])
        if len(down.shape) != 2:
            raise ValueError(f"{down.key} must have shape [H, I / 2], got {list(down.shape)}")
        self.hidden, self.inner, self.device, self._origin = down.shape[0], 2 * down.shape[1], down.device, down.key
        check_sizes(down, self.hidden, self.inner)
        _check_projection(down, scales, (self.hidden, self.inner), down.key)
        if looks_tiled(down, scales):
            raise ValueError(f"{scales.key} is tiled 128x4 by its values, but experts' scales must be linear")

    def read(self, expert: int, checks_values: bool = False) -> Expert:
        read, (gate, up, down) = partial(self._projection, expert, checks_values), self._names
        shape = self.inner, self.hidden
        return Expert(read(gate, shape) if self.gated else None, read(up, shape), read(down, shape[::-1]))

    def _is_stranger(self, key: str) -> bool:
        match = _OF_AN_EXPERT.fullmatch(key)
        return not match or match[2] not in self._names

    def _layer(self, expert: int, projection: str) -> tuple[Stored, Stored, Stored, bool]:
        """Its codes, its scales, its global scale, and whether that is alpha."""
        name = f"{self._prefix}{expert}.{projection}"
        found = self._find(f"{expert}.{projection}.", self._keys[expert, projection])
        tensors = found.tensors
        dialect = recognize(tensors, name, f"{name}.")
        if dialect not in (MODELOPT, COMPRESSED_TENSORS):
            keys = [stored.key for stored in tensors.values()]
            raise ValueError(f"experts must be stored as by ModelOpt or compressed-tensors, got {keys}")
        refuse_strangers(tensors, dialect, name)
        if "bias" in tensors:
            refuse([tensors["bias"].key])
        codes = tensors[dialect.codes]
        shape = declared_shape(found, name)
        if shape is not None and shape != (*codes.shape[:-1], 2 * codes.shape[-1]):
            raise ValueError(f"{codes.key} has shape {list(codes.shape)}, but is declared to hold {list(shape)}")
        return codes, tensors[dialect.scales], tensors[dialect.weight_global], dialect.holds_reciprocals

    def _projection(self, expert: int, checks_values: bool, name: str, shape: tuple[int, int]) -> Projection:
        codes, scales, stored, is_alpha = self._layer(expert, name)
        _check_projection(codes, scales, shape, self._origin)
        factor = read_factor(stored, stored.device, checks_values)
        rows, depth = shape
        alpha = factor if is_alpha else factor.reciprocal()
        projection = Projection(codes.rows(0, rows, depth // 2), scales.rows(0, rows, depth // BLOCK), alpha)
        if checks_values:
            check_block_scales(scales.key, projection.scales)
            check_positive(f"the reciprocal of {stored.key}", alpha)
        return projection


def _routed_experts(checkpoint: Checkpoint, prefix: str) -> int:
    """The rows of the router beside the experts, or 0. Nothing else shows that the last expert is missing."""
    if not f".{prefix}".endswith(".experts."):
        return 0
    try:
        router = find(checkpoint, prefix.removesuffix("experts.") + "gate.").tensors.get("weight")
    except (FileNotFoundError, ValueError):  # only the experts' own files and tensors need be at hand
        return 0
    return router.shape[0] if router and len(router.shape) == 2 else 0


def _check_projection(codes: Stored, scales: Stored, shape: tuple[int, int], origin: str) -> None:
    rows, depth = shape
    check_stored(codes, (rows, depth // 2), CODE_DTYPES, origin)
    check_stored(scales, (rows, depth // BLOCK), SCALE_DTYPES, origin)
