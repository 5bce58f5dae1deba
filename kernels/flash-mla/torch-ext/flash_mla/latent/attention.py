"""What a path is given: a checked call, and the outputs that it must fill.

Those are aligned and contiguous, except that prefill's `out` may have gaps between its tokens.

How a token's keys are split among programs decides the order of their sum. Where a call `is_batch_invariant`, that must
not depend on the rest of the batch.
"""

from typing import Any, NamedTuple

from .._runtime import Operand
from ..cache.formats import Format


class Keys(NamedTuple):
    """The keys that sparse attention takes from one cache."""

    cache: Operand  # uint8 [blocks, page_size, 1, token_bytes], or 16-bit [blocks, page_size, 1, d]
    indices: Operand  # int32 [b, s_q, topk]
    lengths: Operand | None  # int32 [b]
    rope_cache: Operand | None = None  # the last 64 channels, if `cache` has only 512 of 576; never with two scopes


class SparseAttention(NamedTuple):
    q: Operand  # [b, s_q, h_q, d]
    scopes: tuple[Keys, ...]  # the main cache's, then the extra one's
    format: Format
    extra_format: Format  # the same, except for FP4 beside V4.1
    scale: float
    sink: Operand | None
    out: Operand
    lse: Operand
    max_logits: Operand | None
    is_batch_invariant: bool = False
    in_base_2: bool = False  # `lse` and `max_logits`
    out_stride: Any = None  # between the tokens of `out`, if they have gaps

    @property
    def is_prefill(self) -> bool:
        """Prefill alone has `max_logits`. It has one scope, whose pages hold one key."""
        return self.max_logits is not None


class DenseAttention(NamedTuple):
    q: Operand  # [b, h_kv, rows, d]
    cache: Operand  # [blocks, page_size, h_kv, d]
    table: Operand  # int32 [b, max_blocks]
    lengths: Operand  # int32 [b]
    format: Format
    scale: float
    causal_tokens: int  # the rows form this many equal runs; the last sees every key, and each earlier one a key fewer
    out: Operand
    lse: Operand
    is_batch_invariant: bool
    leftpad: Operand | None  # int32 [b]
    rope_cache: Operand | None  # the last 64 channels, if `cache` has only 512 of 576
    descales: tuple[Operand, ...] = ()  # q's and the cache's, if both are uint8 e4m3 codes

    @property
    def longest(self) -> int:
        """What lengths are clamped to. It leaves 32-bit positions room to run a few tiles past the end."""
        return min(self.table.shape[1] * self.cache.shape[1], 2**31 - 1024)
