"""Joining the lists of a cluster's programs, which the GPU always runs together."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.gluon import sync_warps
from ..._runtime.ptx import run
from .memory import COUNTED, COUNTS, JOINED, Thread, position_at, score_at
from .threads import keep_rolled, load, over_lanes, pure, run_if


@gluon.jit
def part_number() -> tensor:
    return pure("mov.u32 $0, %cluster_ctarank;", "=r", ())


@gluon.jit
def _in_part(address: tensor, part: tensor) -> tensor:
    return pure("mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", (address, gl.to_tensor(part)))


@gluon.jit
def prepare_to_join(thread: Thread) -> None:
    run_if(thread.number < 2, "mbarrier.init.shared.b64 [$2], 1", "r", (thread.memory + COUNTED + 8 * thread.number,))
    run("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;", "=r", ())


@gluon.jit
def _send(condition: tensor, value: tensor, address: tensor, signal: tensor, part: tensor) -> None:
    """Unlike a plain store, this needs no fence, which would wait for the whole GPU."""
    PTX: constexpr = "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [$2], $3, [$4]"
    run_if(condition, PTX, "r,r,r", (_in_part(address, part), value, _in_part(signal, part)))


@gluon.jit
def _receive(thread: Thread, signal: tensor, size: tensor) -> None:
    """Wait for so many bytes. Each signal is used once."""
    EXPECT: constexpr = "mbarrier.arrive.expect_tx.shared.b64 _, [$2], $3"
    WAIT: constexpr = (
        "{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [$1], 0; @!p bra again; }"
    )
    run_if(thread.number == 0, EXPECT, "r,r", (signal, gl.to_tensor(size)))
    run(WAIT, "=r,r", (signal,))


@gluon.jit
def join_lists(thread: Thread, part: tensor, count: tensor, FORM: constexpr) -> Any:
    """Append the other parts' lists to the first's, if they all fit. Returns whether they do, and the joint count.

    A program waits for all that is sent to it, so none is written to after it ends.
    """
    memory, other = thread.memory, thread.lane & FORM.parts - 1
    run("barrier.cluster.wait;", "=r", ())  # all have prepared
    sync_warps()  # this list is whole, and nothing beyond it is still being read
    _send(thread.number < FORM.parts, count, memory + COUNTS + 4 * part, memory + COUNTED, other)
    _receive(thread, memory + COUNTED, 4 * FORM.parts)
    counts = load(memory + COUNTS + 4 * other)
    before = over_lanes("add", gl.where(thread.lane < part, counts, 0))
    total = over_lanes("add", gl.where(thread.lane < FORM.parts, counts, 0))
    if total <= FORM.capacity:
        if part == 0:
            _receive(thread, memory + JOINED, 8 * (total - count))
        else:
            for first in range(32 * thread.warp, count, 32 * gl.num_warps()):
                keep_rolled()
                place = first + thread.lane
                sources = score_at(thread, place), position_at(thread, place, FORM)
                entry = load(sources[0]), load(sources[1])
                for i in gl.static_range(2):
                    _send(place < count, entry[i], sources[i] + 4 * before, memory + JOINED, 0)
    return total <= FORM.capacity, total
