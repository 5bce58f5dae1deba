"""What every path gets, and the records that its kernels read.

Without a table, each request has the page of its own number. Flat keys are so the page of a single request.
"""

from typing import Any, NamedTuple

import torch

from .._runtime import Operand, Strided, unaligned, varying


class Scoring(NamedTuple):
    q: Operand  # [requests, tokens, heads, channels]
    weights: Operand  # [requests, tokens, heads]
    keys: Operand  # [pages, page_size, channels]
    scales: Operand | None  # [pages, page_size]
    table: Operand | None  # [requests, pages of a request]
    starts: Operand | None  # [requests, tokens]
    ends: Operand  # likewise, or [requests] for each one's last token
    out: Operand  # [requests, tokens, columns]
    shifts: bool  # whether a row's first key is in column 0

    @property
    def is_fp8(self) -> bool:
        return self.q.dtype == torch.float8_e4m3fn

    @property
    def key_count(self) -> Any:
        """The most that a request can have."""
        return self.keys.shape[1] if self.table is None else self.table.shape[1] * self.keys.shape[1]


class Form(NamedTuple):
    """What a binary is compiled for."""

    heads: int
    channels: int
    has_table: bool
    page_size: int  # or 0 where it may grow
    is_fp8: bool
    has_starts: bool
    staggers: bool  # whether `ends` has only each request's last token
    shifts: bool

    @classmethod
    def of(cls, call: Scoring) -> "Form":
        heads, channels = map(int, call.q.shape[2:])
        has_table, has_starts = call.table is not None, call.starts is not None
        page_size = int(call.keys.shape[1]) if has_table and call.is_fp8 else 0
        return cls(heads, channels, has_table, page_size, call.is_fp8, has_starts, call.ends.ndim == 1, call.shifts)


class Ranges(NamedTuple):
    starts: Strided
    ends: Strided
    tokens: Any
    key_count: Any
    columns: Any

    @classmethod
    def of(cls, call: Scoring) -> "Ranges":
        ends = call.ends[:, None] if call.ends.ndim == 1 else call.ends
        starts = ends if call.starts is None else call.starts
        # Far more keys than any memory holds could overflow the rounding up to whole tiles.
        sizes = call.q.shape[1], min(call.key_count, 2**31 - 2**16), call.out.shape[2]
        return cls(integers(starts), integers(ends), *varying(sizes))


def integers(x: Operand) -> Strided:
    """A small table, whose slices all take one binary."""
    return Strided(unaligned(x), varying(x.strides))
