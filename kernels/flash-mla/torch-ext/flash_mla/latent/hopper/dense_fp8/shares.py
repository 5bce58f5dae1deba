"""Which worker attends to which keys.

The requests are laid end to end as cells, an empty one for the cost of starting and then one for each block of 64 keys.
Each worker takes an equal share of consecutive cells, and so leaves at most two partial results: number 2w for the
request that it joined midway, and 2w + 1 for the one that it began and did not finish.
Batch-invariant calls round those shares to `pieces`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ...._runtime.ptx import running_sum
from ...persistent.pieces import piece_length

KEYS = constexpr(64)
LEAST_SHARE = constexpr(3)
_AT_ONCE = constexpr(512)


class Requests(NamedTuple):
    count: Any
    lengths: Any
    longest: Any  # what lengths are clamped to
    merges: Any  # [min(count, workers), 3]: a request, the worker that began it, how many more follow
    pieces: Any = ()  # none or one; with it, `merges` has room for each request and counts its pieces


@gluon.jit
def length_of(requests: Requests, request: tensor) -> tensor:
    return gl.minimum(gl.maximum(gl.load(requests.lengths + request, request < requests.count, 0), 0), requests.longest)


@gluon.jit
def cells_of(length: tensor) -> tensor:
    return (length + (KEYS - 1)) // KEYS + 1


@gluon.jit
def _cells_from(requests: Requests, first: tensor) -> tensor:
    request = first + gl.arange(0, _AT_ONCE, gl.BlockedLayout([4], [32], [4], [0]))
    return gl.where(request < requests.count, cells_of(length_of(requests, request)), 0)


@gluon.jit
def find_share(requests: Requests, origin: tensor) -> gl.tuple:
    """The share, and the request and its cell at which this worker starts."""
    total = 0
    for first in range(origin, requests.count, _AT_ONCE):
        total += gl.sum(_cells_from(requests, first), 0)
    share = gl.maximum(gl.cdiv(total, gl.num_programs(1)), LEAST_SHARE)
    start, request, cells_before = gl.program_id(1) * share, origin, 0
    for first in range(origin, requests.count, _AT_ONCE):
        if request == first:
            cells = _cells_from(requests, first)
            passed = running_sum(cells) <= start - cells_before
            request += gl.sum(passed.to(gl.int32), 0)
            cells_before += gl.sum(gl.where(passed, cells, 0), 0)
    return share, request, start - cells_before


@gluon.jit
def first_piece(requests: Requests, share: tensor, request: tensor, cell: tensor) -> gl.tuple:
    """Move a worker's start on to that of a piece. A request's first piece starts with its empty cell."""
    cells = cells_of(length_of(requests, request))
    length = piece_length(cells - 1, requests.pieces[0].most)
    start = gl.where(cell == 0, 0, gl.minimum(gl.maximum(gl.cdiv(cell - 1, length), 1) * length + 1, cells))
    return share - (start - cell), request + (start == cells).to(gl.int32), gl.where(start == cells, 0, start)


@gluon.jit
def record_followers(requests: Requests, request: tensor, followers: tensor) -> None:
    if len(requests.pieces) == 1:
        entry, first = requests.merges + 3 * request, request * requests.pieces[0].most
    else:
        # Only a worker's last request can be unfinished, so that one may overwrite the earlier ones.
        entry = requests.merges + 3 * gl.where(requests.count > gl.num_programs(1), gl.program_id(1), request)
        first = gl.program_id(1)
    if gl.program_id(0) == 0:
        gl.store(entry, request)
        gl.store(entry + 1, first)
        gl.store(entry + 2, followers)
