"""Where the keys' pages and scales are."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import Strided, address, unaligned, varying
from ..scoring import Scoring, integers


class Pages(NamedTuple):
    scales: Strided
    table: Strided
    count: Any

    @classmethod
    def of(cls, call: Scoring) -> "Pages":
        assert call.scales is not None
        scales = Strided(unaligned(call.scales), (varying(call.scales.stride(0)), call.scales.stride(1)))
        return cls(scales, integers(call.ends if call.table is None else call.table), varying(call.keys.shape[0]))


@gluon.jit
def page_of(pages: Pages, request: tensor, key: tensor, end: tensor, FORM: constexpr) -> tensor:
    """As the table has it, so it may be outside the cache. From `end` on it is -1."""
    if FORM.has_table:
        return gl.load(address(pages.table, (request, key.to(gl.uint32) // FORM.page_size)), key < end, -1)
    else:
        return gl.where(key < end, 0, -1)
