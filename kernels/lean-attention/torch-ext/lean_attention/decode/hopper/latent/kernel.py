"""The kernel, and its accumulator: one or two warpgroups that add up the weighted values, and store each segment."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ...._runtime.ring import receive
from ...arguments import Inputs, Outputs, Partials
from ...nvidia.start import await_inputs, begin
from ...results import store_segment
from ...schedule import Schedule, Segment, Work, is_live, next_segment, read_bounds
from .loader import load
from .products import add_product, any_exceeds, by_head, count_along, declare_vote, in_runs, new_sums
from .protocol import (
    DECAY,
    LOG,
    ROLE_WARPS,
    TOKENS,
    TOTAL,
    Handover,
    Stages,
    count_blocks,
    new_handover,
    new_stages,
    note_of,
    signal_free,
    weights_of,
)
from .scorer import score

_BARRIER = constexpr(14)  # Triton numbers its own from 0


@gluon.jit
def _add_block(out: tensor, keys: Stages, handover: Handover, stage: tensor, FORM: constexpr) -> tensor:
    ACROSS: constexpr = 0 if FORM.is_transposed else 1
    decay = note_of(handover, stage, DECAY).load(gl.SliceLayout(ACROSS, out.type.layout))
    if any_exceeds(1.0 - decay, FORM.heads // 4 if FORM.is_transposed else 2, 0.0, _BARRIER):
        out *= gl.expand_dims(decay, ACROSS)
    out = add_product(weights_of(keys, stage, FORM), keys.lead.index(stage), out, True, FORM)
    return warpgroup_mma_wait(0, deps=[out])


@gluon.jit
def _write_in_runs(rows: tensor, real: tensor, channel: tensor, out: tensor, VALUE_DIM: constexpr) -> None:
    """As a product leaves them, 16-bit values would fill only half of each sector that a store touches."""
    out = out.to(rows.dtype.element_ty)
    if out.dtype != gl.float32:
        out = in_runs(out)
    LAYOUT: constexpr = out.type.layout
    gl.store(gl.convert_layout(rows, LAYOUT) + count_along(out, 1), out, gl.convert_layout(real, LAYOUT))


@gluon.jit
def _accumulate(
    keys: Stages,
    handover: Handover,
    outputs: Outputs,
    partials: Partials,
    group: tensor,
    schedule: Schedule,
    segment: Segment,
    FORM: constexpr,
) -> None:
    item = 0
    while is_live(schedule, segment):
        out, end, stage = new_sums(FORM.lead, FORM), item + count_blocks(segment), 0
        while item < end:
            stage = receive(handover.ring, item)
            if segment.last > segment.first:  # a request without tokens has read slot 0, which may hold anything
                out = _add_block(out, keys, handover, stage, FORM)
            if item + 1 < end:
                signal_free(keys, item)
            item += 1
        result = by_head(out, FORM)
        total = note_of(handover, stage, TOTAL).load(gl.SliceLayout(1, result.type.layout))[:, None]
        log = note_of(handover, stage, LOG).load(gl.SliceLayout(1, result.type.layout))[:, None]
        signal_free(keys, item - 1)
        result *= gl.where(total == 0.0, 0.0, 1.0 / total)
        row, channel = count_along(result, 0), count_along(result, 1)
        store_segment(outputs, partials, schedule, segment, group, row, channel, result, log, FORM.lead, _write_in_runs)
        segment = next_segment(schedule, segment)


@gluon.jit(do_not_specialize=["work"])
def attend_latent(inputs: Inputs, outputs: Outputs, partials: Partials, work: Work, FORM: constexpr) -> None:
    DTYPE: constexpr = inputs.q.data.dtype.element_ty if FORM.kv_format == "" else gl.float16
    declare_vote()
    await_inputs()
    if work.bounds is not None:
        start, stop = read_bounds(work)
        work = Work(start, stop, *work[2:])
        if start == stop:
            return
    span, share, segment = begin(inputs.indptr, partials, work)
    schedule = Schedule(inputs.indptr, work, span, share)
    queries, keys = new_stages(DTYPE, 1, FORM.heads, FORM.lead), new_stages(DTYPE, 2, TOKENS, FORM.lead)
    handover = new_handover(keys, FORM.heads)
    gl.warp_specialize(
        [
            (_accumulate, (keys, handover, outputs, partials, inputs.group, schedule, segment, FORM)),
            (score, (queries, keys, handover, inputs, schedule, segment, FORM)),
            (load, (queries, keys, inputs, schedule, segment, FORM)),
        ],
        [ROLE_WARPS, ROLE_WARPS],
        [FORM.scorer_registers, FORM.loader_registers],
    )
