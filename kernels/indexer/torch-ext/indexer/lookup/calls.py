"""The two calls' records and checks."""

from typing import Any, NamedTuple

import torch

from .._runtime import AnyTensor, check_integer, check_strided, checked_flag, is_tensor
from ..logits.checks import FP8_OR_16_BITS, check_flat, check_paged
from ..selection.calls import MOST_COLUMNS

_INT32 = (torch.int32,)


class Flat(NamedTuple):
    q: AnyTensor
    keys: AnyTensor
    scales: AnyTensor | None
    weights: AnyTensor
    starts: AnyTensor
    ends: AnyTensor
    k: int
    max_seqlen_k: int | None
    offsets: AnyTensor | None

    def checked(self) -> "Flat":
        check_flat(*self[:6], FP8_OR_16_BITS)  # type: ignore[call-arg]
        _check_count("k", self.k, 0)
        if self.max_seqlen_k is not None:
            check_integer("max_seqlen_k", self.max_seqlen_k, least=0)
        if self.offsets is not None:
            check_strided("offsets", self.offsets, self.q.shape[:1], _INT32, self.q.device)
        return self


class Paged(NamedTuple):
    q: AnyTensor
    kv_cache: AnyTensor
    weights: AnyTensor
    context_lens: AnyTensor
    block_table: AnyTensor | None
    k: int
    max_context_len: int | None
    first_keys: AnyTensor | None
    slot_table: AnyTensor | None
    slot_page_size: int | None
    as_positions: bool

    def checked(self) -> "Paged":
        """With a row of `weights` for each query."""
        q, weights = self.q, self.weights
        if is_tensor(q) and is_tensor(weights) and (q.ndim, weights.ndim) == (4, 3):
            check_strided("weights", weights, q.shape[:3], (torch.float32,))
            weights = weights.reshape(q.shape[0] * q.shape[1], q.shape[2])
        check_paged(q, self.kv_cache, weights, self.context_lens, self.block_table, FP8_OR_16_BITS)
        _check_count("k", self.k, 0)
        if self.max_context_len is not None:
            check_integer("max_context_len", self.max_context_len, least=0)
        if self.first_keys is not None:
            check_strided("first_keys", self.first_keys, q.shape[:2], _INT32, q.device)
        call = self._replace(weights=weights, as_positions=checked_flag("as_positions", self.as_positions))
        call._check_slots()
        return call

    def _check_slots(self) -> None:
        if self.slot_table is not None:
            check_strided("slot_table", self.slot_table, (self.q.shape[0], "pages"), _INT32, self.q.device)
            if self.as_positions:
                raise ValueError(f"slot_table must be None with as_positions, got shape {list(self.slot_table.shape)}")
        if self.slot_page_size is not None:
            _check_count("slot_page_size", self.slot_page_size, 1)
            if self.slot_table is None:
                raise ValueError(f"slot_page_size must be None without a slot_table, got {self.slot_page_size}")

    @property
    def table_of_slots(self) -> AnyTensor | None:
        """The table that turns positions into results, if any does."""
        if self.as_positions:
            return None
        return self.block_table if self.slot_table is None else self.slot_table


def _check_count(name: str, value: Any, least: int) -> None:
    check_integer(name, value, least)
    if value > MOST_COLUMNS:
        raise ValueError(f"{name} must be at most {MOST_COLUMNS}, got {value}")
