"""The scorer: one warpgroup that holds the query, multiplies it by each block and exponentiates."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..._runtime.gluon import sync_warps
from ..._runtime.ptx import opaque, run, shared_value
from ..persistent.results import Results, finish_heads
from ..persistent.variant import BY_TABLE
from . import softmax
from .gather import row_of
from .horizon import mask_beyond_horizon
from .memory import (
    FOUR_WORDS,
    PANEL_BYTES,
    TAILS,
    Pipeline,
    barriers_address,
    factors_address,
    panel_address,
    read_word,
    slot_address,
)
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
from .softmax import Scales
from .threads import HEADS, SCORES, afresh, heads_of, scorer_threads

QUERY_OPERAND = constexpr(gl.DotOperandLayout(0, SCORES.value, 2))


@gluon.constexpr_function
def _resident_widths(has_rope: bool) -> tuple:
    """The query's leading channels, kept in registers. With 16 more, ptxas would serialise every product."""
    return (256, 128, 32, 16) if has_rope else (256, 128)


@gluon.constexpr_function
def _start(widths: tuple, piece: int) -> int:
    return sum(widths[:piece])


@gluon.constexpr_function
def _matrix_loads(first: int, width: int) -> str:
    """The results are pairs of channels; each channel's operand is the address of the lane's first chunk."""
    lines = [".reg .b32 at;"]
    for i, channel in enumerate(range(first, first + width, 16)):
        lines.append(f"xor.b32 at, ${width // 4}, {channel % 64 * 2};")
        results, panel = ", ".join(f"${4 * i + k}" for k in range(4)), channel // 64 * PANEL_BYTES.value
        lines.append(f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{{results}}}, [at + {panel}];")
    return "{\n" + "\n".join(lines) + "\n}"


@gluon.constexpr_function
def _matrix_constraints(width: int) -> str:
    return ",".join(["=&r"] * (width // 4) + ["r"] * (width // 2))


@gluon.jit
def _load_matrices(start: tensor, FIRST: constexpr, DTYPE: constexpr) -> tensor:
    WIDTH: constexpr = start.shape[1]
    PTX: constexpr = _matrix_loads(FIRST, WIDTH)
    halves = gl.inline_asm_elementwise(PTX, _matrix_constraints(WIDTH), [start], gl.int16, False, WIDTH // 2)
    return halves.to(DTYPE, bitcast=True)


@gluon.jit
def _take_query(slot: tensor, thread: tensor, DTYPE: constexpr, WIDTHS: constexpr) -> gl.tuple:
    start = slot + row_of(thread) * 128 + (thread & 7 ^ thread >> 4 & 1) * 16
    start = gl.convert_layout(start, gl.SliceLayout(1, QUERY_OPERAND), assert_trivial=True)[:, None]
    pieces = ()
    for i in gl.static_range(len(WIDTHS)):
        pieces += (_load_matrices(start.broadcast_to([64, WIDTHS[i]]), _start(WIDTHS, i), DTYPE),)
    return pieces


@gluon.jit
def _store_normalisers(factors: tensor, thread: tensor, normaliser: tensor) -> None:
    normaliser = gl.convert_layout(normaliser, HEADS, assert_trivial=True)
    run("st.shared.f32 [$1], $2;", "=r,r,f", (factors + 4 * heads_of(thread), normaliser))


@gluon.jit
def _add_product(scores: tensor, query: tensor, keys: shared_memory_descriptor, use_acc: tensor = True) -> tensor:
    return warpgroup_mma(query, keys.permute((1, 0)), scores, use_acc=use_acc, is_async=True)


@gluon.jit
def _await_weight_buffer(barriers: tensor, item: Item) -> None:
    # These weights' last user. In one shift, ptxas schedules the end of each segment differently.
    wait(barriers, RELEASED, shifted(shifted(item, -1), -1))


@gluon.jit
def score(pipe: Pipeline, results: Results, scales: Scales, VARIANT: constexpr) -> None:
    WIDTHS: constexpr = _resident_widths(VARIANT.has_rope)
    FILLED: constexpr = WIDENED if VARIANT.format.is_fp8 else LOADED
    # Handed over near the end of the next block's scores, a block's product with the values fills
    # the tensor cores during that block's softmax. FP8 keys cannot keep their slot so long.
    DEFERS: constexpr = not VARIANT.format.is_fp8
    barriers = barriers_address(pipe, VARIANT)
    thread = scorer_threads()
    item, segment = first_item(), first_segment()
    wait(barriers, LOADED, item)
    note = read_word(pipe.notes, item.slot)
    while note != STOP:
        query = _take_query(slot_address(pipe, item.slot), afresh(thread, item.slot), pipe.slots.dtype, WIDTHS)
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

            if has_holes | (scales.early != 1.0):
                if VARIANT.lookup == BY_TABLE:
                    x = mask_beyond_horizon(x * scales.early, pipe.holes.index(item.slot), afresh(thread, item.slot))
                else:
                    x = softmax.mask(x * scales.early, pipe.holes.index(item.slot), afresh(thread, item.slot))
            state, weights, rescale = softmax.advance(state, x, scales.late_in_base_2)
            weights_at, rescales_at = panel_address(pipe, buffer), factors_address(pipe, buffer, VARIANT)
            softmax.store(weights.to(keys.dtype), rescale, afresh(thread, item.slot), weights_at, rescales_at)
            if not DEFERS:
                arrive(barriers, SCORED, item)
        if DEFERS:
            arrive(barriers, SCORED, item)
        segment = adjacent_segment(segment)

        top, base, total = gl.max(state.top, 1) * scales.late, shared_value(state.base, 1), gl.sum(state.sums, 1)
        normaliser = finish_heads(results, note, heads_of(afresh(thread, item.slot)), top, base, total, VARIANT)
        if len(scales.of_values) == 1:
            normaliser *= scales.of_values[0]
        item = shifted(item, 1)
        _await_weight_buffer(barriers, item)
        _store_normalisers(factors_address(pipe, weight_buffer(item), VARIANT), afresh(thread, item.slot), normaliser)
        wait(barriers, LOADED, item)
        note = read_word(pipe.notes, item.slot)
    arrive(barriers, SCORED, item)
