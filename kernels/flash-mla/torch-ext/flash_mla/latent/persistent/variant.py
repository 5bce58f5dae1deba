"""What a compiled kernel is specialised on, besides its arguments' types."""

from typing import NamedTuple

from triton.experimental.gluon.language import constexpr

from ...cache.formats import Format

# How keys are found: prefill's indices name rows, sparse decode's name slots of pages, and dense decode has a table.
BY_ROW, BY_SLOT, BY_TABLE = constexpr(0), constexpr(1), constexpr(2)


class Variant(NamedTuple):
    format: Format
    lookup: int
    has_rope: bool  # keys have 64 channels beyond their value's 512
    splits: bool  # a segment may cover only part of a query's keys
    in_base_2: bool  # the statistics
    extra_format: Format
    mixes: bool  # the extra cache's format is not the main one's
