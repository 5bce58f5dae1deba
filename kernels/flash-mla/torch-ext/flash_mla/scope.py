"""The keys that a call attends to in one cache."""

from typing import NamedTuple

from torch import Tensor


class KeyScope(NamedTuple):
    """Sparse attention's keys."""

    cache: Tensor  # uint8 [blocks, page_size, 1, token_bytes], 16-bit [blocks, page_size, 1, d] or [s_kv, 1, d]
    indices: Tensor  # int32 [b, s_q, topk]
    lengths: Tensor | None  # int32 [b]


class PagedKeys(NamedTuple):
    """Dense decode's keys."""

    cache: Tensor  # [blocks, page_size, h_kv, d]
    table: Tensor  # int32 [b, max_blocks]
    lengths: Tensor  # int32 [b]

    @property
    def longest(self) -> int:
        """What lengths are clamped to. It leaves 32-bit positions room to run a few tiles past the end."""
        return min(self.table.shape[1] * self.cache.shape[1], 2**31 - 1024)
