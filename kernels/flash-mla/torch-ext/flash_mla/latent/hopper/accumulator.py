"""The accumulator: two warpgroups that hold the output, and widen quantised keys between its products."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_accumulator,
)

from ..persistent.results import Results, is_partial, store_partial
from .memory import Pipeline, barriers_address, read_word, slot_address, weights_in
from .output import store_output
from .protocol import (
    KEYS,
    LOADED,
    NOTHING,
    QUERY,
    RELEASED,
    SCORED,
    STOP,
    WIDENED,
    Item,
    arrive,
    first_item,
    shifted,
    wait,
    weight_buffer,
)
from .widen import widen, widening_offsets

# Products are 128 channels wide because ptxas refuses wider ones in a kernel that starts with 128 registers.
OUTPUT = constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16]))
HEADS = constexpr(gl.SliceLayout(1, OUTPUT.value))

# A thread's 128 outputs alternate in pairs between its two heads. Gluon cannot branch per warp.
_RESCALE = constexpr(
    "{ .reg .pred same; setp.eq.f32 same, $256, 1.0; setp.eq.and.f32 same, $258, 1.0, same;\n"
    "vote.sync.all.pred same, same, -1; @same bra.uni DONE;\n"
    + "".join(f"mul.f32 ${i}, ${i}, ${256 + (i & 2)};\n" for i in range(128))
    + "DONE: }"
)
_IN_PLACE = constexpr(",".join(["=f"] * 128 + [str(i) for i in range(128)]))
_RESCALE_CONSTRAINTS = constexpr(_IN_PLACE.value + ",f" * 128)


@gluon.jit
def _rescale(out: tensor, factors: tensor) -> tensor:
    """Multiply each head's output by its factor; a warp whose factors are all 1 skips the work."""
    return gl.inline_asm_elementwise(_RESCALE, _RESCALE_CONSTRAINTS, [out, factors[:, None]], gl.float32, True, 128)


@builtin
def _registers_of(pending: warpgroup_mma_accumulator, _semantic: Any = None) -> tensor:
    return tensor(pending.handle, pending.type.tensor_type)


@gluon.jit
def _await_own(pending: warpgroup_mma_accumulator) -> tensor:
    """Triton 3.9's own wait makes the two warpgroups meet, although they run half a product apart."""
    PTX: constexpr = "wgmma.wait_group.sync.aligned 0;"
    return gl.inline_asm_elementwise(PTX, _IN_PLACE, [_registers_of(pending)], gl.float32, False, 128)


@gluon.jit
def _look_ahead(pipe: Pipeline, barriers: tensor, item: Item, VARIANT: constexpr) -> gl.tuple:
    """Wait for the next item or, with FP8, the one after; return its slot, its note, and if it has the extra format."""
    ahead = shifted(item, 2 if VARIANT.format.is_fp8 else 1)
    wait(barriers, LOADED, ahead)
    note = read_word(pipe.notes, ahead.slot)
    return ahead.slot, note, read_word(pipe.are_extra[0], ahead.slot) if VARIANT.mixes else gl.to_tensor(0)


@gluon.jit
def _prepare(pipe: Pipeline, offsets: tensor, next_note: tensor, ahead: gl.tuple, VARIANT: constexpr) -> gl.tuple:
    """Widen the item ahead, if it needs that; return the notes of the next two items."""
    FORMAT: constexpr = VARIANT.format
    EXTRA: constexpr = VARIANT.extra_format
    slot, note, is_extra = ahead
    if not FORMAT.is_fp8:
        return note, next_note
    else:
        if note >= KEYS:
            if VARIANT.mixes and is_extra != 0:
                widen(slot_address(pipe, slot), offsets, EXTRA)
            else:
                widen(slot_address(pipe, slot), offsets, FORMAT)
        return next_note, note


@gluon.jit
def _pass_on_next(barriers: tensor, item: Item, FORMAT: constexpr) -> None:
    """Give the scorer the item after this one, which was widened last."""
    if FORMAT.is_fp8:
        fence_async_shared()
        arrive(barriers, WIDENED, shifted(item, 1))


@gluon.jit
def accumulate(pipe: Pipeline, results: Results, VARIANT: constexpr) -> None:
    FORMAT: constexpr = VARIANT.format
    barriers = barriers_address(pipe, VARIANT)
    offsets = widening_offsets() if FORMAT.is_fp8 else 0
    # Start as far before the first item as `_look_ahead` sees.
    item = shifted(first_item(), -2 if FORMAT.is_fp8 else -1)
    note, next_note = gl.to_tensor(NOTHING), gl.to_tensor(NOTHING)
    while note != STOP:
        # A query's slot is free once the scorer holds it and the previous output has passed through.
        wait(barriers, SCORED, item)
        arrive(barriers, RELEASED, item, note == QUERY)
        ahead = _look_ahead(pipe, barriers, item, VARIANT)
        note, next_note = _prepare(pipe, offsets, next_note, ahead, VARIANT)
        item = shifted(item, 1)

        if note >= KEYS:
            out = gl.zeros([64, 512], gl.float32, OUTPUT)
            target = 0
            while note >= KEYS:
                wait(barriers, SCORED, item)
                buffer = weight_buffer(item)
                out = _rescale(out, pipe.factors.index(buffer).load(HEADS))
                pending = warpgroup_mma(weights_in(pipe, buffer), pipe.slots.index(item.slot), out, is_async=True)
                # Only now, so that this product, which widening waits for, goes ahead of that item's scores.
                _pass_on_next(barriers, item, FORMAT)
                ahead = _look_ahead(pipe, barriers, item, VARIANT)
                out = _await_own(pending)
                arrive(barriers, RELEASED, item)
                target = note
                note, next_note = _prepare(pipe, offsets, next_note, ahead, VARIANT)
                item = shifted(item, 1)
            _pass_on_next(barriers, item, FORMAT)

            # The next item brings the normalisers, and lends its slot.
            wait(barriers, SCORED, item)
            out *= pipe.factors.index(weight_buffer(item)).load(HEADS)[:, None]
            if VARIANT.splits and is_partial(target):
                store_partial(results, target, out)
            else:
                store_output(results, target, out, slot_address(pipe, item.slot))
        else:
            _pass_on_next(barriers, item, FORMAT)
