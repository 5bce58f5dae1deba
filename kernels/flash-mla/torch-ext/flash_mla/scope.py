"""The keys that a call attends to in one cache."""

from typing import NamedTuple

from torch import Tensor


class KeyScope(NamedTuple):
    """Sparse attention's keys."""

    cache: Tensor  # uint8 [blocks, page_size, 1, token_bytes], 16-bit [blocks, page_size, 1, d] or [s_kv, 1, d]
    indices: Tensor  # int32 [b, s_q, topk]
    lengths: Tensor | None  # int32 [b]
