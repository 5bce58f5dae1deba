"""A program's shared memory: a list of candidates, in order of position, and what its warps tell each other."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.gluon import address_of, sync_warps
from ..._runtime.ptx import uniform
from .threads import load, over_lanes, store_if, thread_number

BIN_BITS = constexpr(10)
WARP_COLUMNS = constexpr(1024)  # that a warp filters at once

# Offsets in bytes. The bins are zero whenever no search is using them.
BINS = constexpr(0)
# One more bin follows them, for the keys that are out of the search.
TOTALS = constexpr(4224)  # one for each warp, as are the next two
LOWEST = constexpr(4352)
HIGHEST = constexpr(4480)
VERDICT = constexpr(4608)  # of a round of the search
COUNTED = constexpr(4640)  # an mbarrier: every part's count has arrived
JOINED = constexpr(4648)  # another, in the first part: every list has arrived
COUNTS = constexpr(4672)  # of each part's candidates
SCORES = constexpr(5120)  # float32, but keys during a search; the positions follow


class Form(NamedTuple):
    capacity: int  # of the list: a multiple of 128, and at least WARP_COLUMNS more than k
    samples: int  # that are read at once: a multiple of four for each thread
    parts: int  # the programs of a cluster, which share a row
    is_hopper: bool


class Thread(NamedTuple):
    number: Any
    lane: Any
    warp: Any
    memory: Any  # the address that the offsets count from


@gluon.constexpr_function
def _layouts(warps: int, parts: int) -> tuple[gl.SwizzledSharedLayout, gl.BlockedLayout]:
    """Each program of a cluster has the whole of its own."""
    copies = [[0]] * (parts.bit_length() - 1)
    return gl.SwizzledSharedLayout(1, 1, 1, [0], copies), gl.BlockedLayout([1], [32], [warps], [0], copies)


@gluon.jit
def allocate(FORM: constexpr) -> gl.shared_memory_descriptor:
    SHARED: constexpr = _layouts(gl.num_warps(), FORM.parts)[0]
    BLOCKED: constexpr = _layouts(gl.num_warps(), FORM.parts)[1]
    buffer = gl.allocate_shared_memory(gl.int32, [(SCORES + 8 * FORM.capacity) // 1024, 256], SHARED)
    for kibibyte in gl.static_range(2**BIN_BITS // 256):
        buffer.index(kibibyte).store(gl.zeros([256], gl.int32, BLOCKED))
    return buffer


@gluon.jit
def this_thread(buffer: gl.shared_memory_descriptor) -> Thread:
    number = thread_number()
    return Thread(number, number & 31, uniform(number >> 5), address_of(buffer, 0))


@gluon.jit
def score_at(thread: Thread, place: tensor) -> tensor:
    return thread.memory + SCORES + 4 * place


@gluon.jit
def position_at(thread: Thread, place: tensor, FORM: constexpr) -> tensor:
    return score_at(thread, place) + 4 * FORM.capacity


@gluon.jit
def share_totals(thread: Thread, total: tensor) -> Any:
    """From each warp's total, which its last lane holds: the sum of earlier warps', of all, and warp `lane`'s own."""
    sync_warps()  # the last totals have been read
    store_if(thread.lane == 31, thread.memory + TOTALS + 4 * thread.warp, total)
    sync_warps()
    totals = gl.where(thread.lane < gl.num_warps(), load(thread.memory + TOTALS + 4 * thread.lane), 0)
    return over_lanes("add", gl.where(thread.lane < thread.warp, totals, 0)), over_lanes("add", totals), totals
