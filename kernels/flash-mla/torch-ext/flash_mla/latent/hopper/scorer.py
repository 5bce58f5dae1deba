"""The scorer: one warpgroup that holds the query, multiplies it by each block and exponentiates."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..._runtime.gluon import sync_warps
from ..._runtime.ptx import opaque, shared_value
from . import softmax
from .horizon import mask_beyond_horizon
from .memory import FOUR_WORDS, TAILS, Pipeline, barriers_address, factors_address, panel_address, read_word
from .protocol import (
    KEYS,
    LOADED,
    RELEASED,
    ROPE_LOADED,
    SCORED,
    STOP,
    TAILS_LOADED,
    TAILS_READ,
    WIDENED,
    Item,
    adjacent_segment,
    arrive,
    first_item,
    first_segment,
    shifted,
    wait,
    weight_buffer,
)
from .results import LOG2E, Results, finish_heads
from .softmax import SCORES
from .variant import BY_TABLE

QUERY_OPERAND = constexpr(gl.DotOperandLayout(0, SCORES.value, 2))


@gluon.constexpr_function
def _resident_widths(has_rope: bool) -> tuple:
    """The query's leading channels, kept in registers. With 16 more, ptxas would serialise every product."""
    return (256, 128, 32, 16) if has_rope else (256, 128)


@gluon.constexpr_function
def _start(widths: tuple, piece: int) -> int:
    return sum(widths[:piece])


@gluon.jit
def _take_query(slot: shared_memory_descriptor, WIDTHS: constexpr) -> gl.tuple:
    pieces = ()
    for i in gl.static_range(len(WIDTHS)):
        pieces += (slot.slice(_start(WIDTHS, i), WIDTHS[i], 1).load(QUERY_OPERAND),)
    return pieces


@gluon.jit
def _add_product(scores: tensor, query: tensor, keys: shared_memory_descriptor, use_acc: tensor = True) -> tensor:
    return warpgroup_mma(query, keys.permute((1, 0)), scores, use_acc=use_acc, is_async=True)


@gluon.jit
def _await_weight_buffer(barriers: tensor, item: Item) -> None:
    # These weights' last user. In one shift, ptxas schedules the end of each segment differently.
    wait(barriers, RELEASED, shifted(shifted(item, -1), -1))


@gluon.jit
def score(pipe: Pipeline, results: Results, scale: tensor, VARIANT: constexpr) -> None:
    WIDTHS: constexpr = _resident_widths(VARIANT.has_rope)
    FILLED: constexpr = WIDENED if VARIANT.format.is_fp8 else LOADED
    # Handed over near the end of the next block's scores, a block's product with the values fills
    # the tensor cores during that block's softmax. FP8 keys cannot keep their slot so long.
    DEFERS: constexpr = not VARIANT.format.is_fp8
    barriers = barriers_address(pipe, VARIANT)
    offsets = softmax.store_offsets()
    # The softmax applies the scale after taking maxima, which suits only a positive one.
    early_scale, late_scale = gl.where(scale > 0, 1.0, scale), gl.where(scale > 0, scale, 1.0)
    item, segment = first_item(), first_segment()
    wait(barriers, LOADED, item)
    note = read_word(pipe.notes, item.slot)
    while note != STOP:
        query = _take_query(pipe.slots.index(item.slot), WIDTHS)
        arrive(barriers, SCORED, item)
        state = softmax.begin()
        while note < 0:
            previous, follows_keys = item, note == KEYS
            item = shifted(item, 1)
            keys = pipe.slots.index(item.slot)
            buffer = weight_buffer(item)
            wait(barriers, FILLED, item)
            x = gl.zeros([64, 64], gl.float32, SCORES)
            for i in gl.static_range(len(WIDTHS)):
                x = _add_product(x, query[i], keys.slice(_start(WIDTHS, i), WIDTHS[i], 1), i > 0)
                if i == 0:  # read while the tensor cores have work queued
                    note = read_word(pipe.notes, item.slot)
                    has_holes = gl.reduce_or(pipe.holes.index(item.slot).load(FOUR_WORDS), 0) != 0
            if not follows_keys:
                wait(barriers, TAILS_LOADED, segment)
            if VARIANT.has_rope:
                x = _add_product(x, pipe.sliver.index(opaque(0)), keys.slice(432, 16, 1))
            x = _add_product(x, pipe.panels.index(opaque(TAILS)), keys.slice(448 if VARIANT.has_rope else 384, 64, 1))
            if DEFERS:
                arrive(barriers, SCORED, previous, follows_keys)
            if VARIANT.has_rope:
                wait(barriers, ROPE_LOADED, item)
                x = _add_product(x, pipe.panels.index(opaque(TAILS + 1)), pipe.panels.index(buffer))
            else:
                x = _add_product(x, pipe.panels.index(opaque(TAILS + 1)), keys.slice(448, 64, 1))
                _await_weight_buffer(barriers, item)
            x = warpgroup_mma_wait(0, deps=[x])
            arrive(barriers, TAILS_READ, segment, note >= 0)
            if VARIANT.has_rope:
                sync_warps()  # the weights will replace RoPE channels that other warps were reading

            if has_holes | (early_scale != 1.0):
                if VARIANT.lookup == BY_TABLE:
                    x = mask_beyond_horizon(x * early_scale, pipe.holes.index(item.slot))
                else:
                    x = softmax.mask(x * early_scale, pipe.holes.index(item.slot))
            state, weights, rescale = softmax.advance(state, x, late_scale * LOG2E)
            weights_at, rescales_at = panel_address(pipe, buffer), factors_address(pipe, buffer, VARIANT)
            softmax.store(weights.to(keys.dtype), rescale, offsets, weights_at, rescales_at)
            if not DEFERS:
                arrive(barriers, SCORED, item)
        if DEFERS:
            arrive(barriers, SCORED, item)
        segment = adjacent_segment(segment)

        top, base, total = gl.max(state.top, 1) * late_scale, shared_value(state.base, 1), gl.sum(state.sums, 1)
        normaliser = finish_heads(results, note, top, base, total, VARIANT)
        item = shifted(item, 1)
        _await_weight_buffer(barriers, item)
        pipe.factors.index(weight_buffer(item)).store(normaliser)
        wait(barriers, LOADED, item)
        note = read_word(pipe.notes, item.slot)
    arrive(barriers, SCORED, item)
