"""How a program's three roles hand work to each other. Nothing else knows of barriers' phases.

A *segment* is one query token's 64 heads against a run of its key blocks. (In dense decode a KV head
stands for the token, and all its rows for the heads.) A segment's *items*, the query and then each block
of 64 keys, pass in order through a ring of three slots:

1. The loader gathers the item into its slot.
2. If it is FP8, which here includes FP4, the accumulator widens it in place.
3. The scorer takes a query into registers, or turns a block into softmax weights.
4. The accumulator adds the weighted block to the output, and releases the slot.

Items also alternate between two small buffers, which hold first a block's RoPE channels, if it has
any, and then its weights. If those channels are e4m3, the loader widens them on their way.

| Signal | Given by | Awaited by |
|---|---|---|
| LOADED | Loader | Scorer; the accumulator, one item ahead or with FP8 two |
| WIDENED | Accumulator, with FP8 | Scorer |
| ROPE_LOADED | Loader, with RoPE | Scorer |
| SCORED | Scorer | Accumulator |
| RELEASED | Accumulator | Loader, for the slot three items on; the weights' next writer, two items on |
| TAILS_LOADED | Loader | Scorer |
| TAILS_READ | Scorer | Loader, for the next segment |

Every signal of an item or a segment from before the first counts as given.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import opaque, run
from .barriers import Gate, arrive_by_warp, arrive_when_copied, arrive_when_stored, initialisation, pass_gate
from .memory import SLOTS

LOADER_WARPS, SCORER_WARPS, ACCUMULATOR_WARPS = constexpr(4), constexpr(4), constexpr(8)
_LOADER_COPIES = 32 * LOADER_WARPS.value  # each thread arrives when its own have landed

_SIGNAL_BYTES = constexpr(32)  # a barrier of 8 bytes for each slot
_arrivals: list[int] = []


def _signal(arrivals: int | constexpr) -> constexpr:
    _arrivals.append(constexpr(arrivals).value)
    return constexpr(len(_arrivals) - 1)


# Of an item:
LOADED = _signal(_LOADER_COPIES + LOADER_WARPS)  # its bytes and its note are in the slot
WIDENED = _signal(ACCUMULATOR_WARPS)  # its FP8 codes have become bf16
ROPE_LOADED = _signal(_LOADER_COPIES)  # its RoPE channels are in its buffer of weights
SCORED = _signal(SCORER_WARPS)  # its weights are written or, for a query, it is in registers
RELEASED = _signal(ACCUMULATOR_WARPS)  # its slot and its buffer of weights are free
# Of a segment:
TAILS_LOADED = _signal(_LOADER_COPIES)  # the query's channels that stay in shared memory are there
TAILS_READ = _signal(SCORER_WARPS)  # the last scores are out, so the next query's tails may come

_INITIALISE = initialisation(
    {
        _SIGNAL_BYTES.value * signal + 8 * slot: arrivals
        for signal, arrivals in enumerate(_arrivals)
        for slot in range(SLOTS.value)
    }
)

# A slot's note says what it holds. A segment's last block carries its target instead, which is
# never negative: twice the query's number, or twice the place of a partial result plus one.
KEYS, QUERY, STOP, NOTHING = constexpr(-1), constexpr(-2), constexpr(-3), constexpr(-4)


class Item(NamedTuple):
    """A place in the order of items. A segment is counted likewise, as an item of a ring with only slot 0."""

    slot: tensor
    phase: tensor


@gluon.jit
def initialise(barriers: tensor) -> None:
    run(_INITIALISE, "=r,r", (barriers,))


@gluon.jit
def first_item() -> Item:
    return Item(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def shifted(item: Item, BY: constexpr) -> Item:
    """The item so many later, or earlier. With three slots that is whole laps, and at most one step."""
    LAPS: constexpr = (BY + 1) // SLOTS
    STEP: constexpr = BY - LAPS * SLOTS
    slot, phase = item
    if LAPS % 2 == 1:
        phase ^= 1
    if STEP != 0:
        wraps = slot == (SLOTS - 1 if STEP == 1 else 0)
        slot = gl.where(wraps, 0 if STEP == 1 else SLOTS - 1, slot + STEP)
        phase = gl.where(wraps, phase ^ 1, phase)
    return Item(slot, phase)


@gluon.jit
def first_segment() -> Item:
    return first_item()


@gluon.jit
def adjacent_segment(segment: Item) -> Item:
    """The one after, or the one before: a barrier cannot tell them apart."""
    return Item(segment.slot, segment.phase ^ 1)


@gluon.jit
def weight_buffer(item: Item) -> tensor:
    """The parity of the item's number, since the ring's length is odd."""
    return opaque((item.slot + item.phase) & 1)


@gluon.jit
def _barrier(barriers: tensor, SIGNAL: constexpr, item: Item) -> tensor:
    return barriers + _SIGNAL_BYTES * SIGNAL + 8 * item.slot


@gluon.jit
def gate_of(barriers: tensor, SIGNAL: constexpr, item: Item) -> Gate:
    """A wait, for the copies that make it themselves."""
    return Gate(_barrier(barriers, SIGNAL, item), item.phase)


@gluon.jit
def wait(barriers: tensor, SIGNAL: constexpr, item: Item) -> None:
    pass_gate(gate_of(barriers, SIGNAL, item))


@gluon.jit
def arrive(barriers: tensor, SIGNAL: constexpr, item: Item, condition: tensor = True) -> None:
    arrive_by_warp(_barrier(barriers, SIGNAL, item), condition)


@gluon.jit
def arrive_after_copies(barriers: tensor, SIGNAL: constexpr, item: Item) -> None:
    arrive_when_copied(_barrier(barriers, SIGNAL, item))


@gluon.jit
def arrive_after_stores(barriers: tensor, SIGNAL: constexpr, item: Item) -> None:
    arrive_when_stored(_barrier(barriers, SIGNAL, item))
