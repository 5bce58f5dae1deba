"""Merge the partial results of the queries that several workers shared, in the keys' order."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import run
from .results import (
    NO_BASE,
    PARTIAL_SIZE,
    PARTIAL_STATS,
    PARTIAL_UNIT,
    Outputs,
    Results,
    conclude,
    read_sinks,
    results_of,
    token_start,
)

# A partial output is stored in quads: two channels of two heads. A thread follows one quad through
# all parts, so nothing crosses threads. The axes are parts, threads, then the quad or its heads.
QUADS = constexpr(gl.BlockedLayout([1, 1, 4], [1, 32, 1], [1, 4, 1], [2, 1, 0]))
HEADS = constexpr(gl.BlockedLayout([1, 1, 2], [1, 32, 1], [1, 4, 1], [2, 1, 0]))
RUN_CHANNELS = constexpr(32)  # what 128 quads cover of 16 heads


@gluon.jit
def _axes(PARTS: constexpr, LAYOUT: constexpr) -> gl.tuple:
    part = gl.arange(0, PARTS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    thread = gl.arange(0, 128, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    inner = gl.arange(0, LAYOUT.size_per_thread[2], gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]
    return part, thread, inner


@gluon.jit
def _parts(first: tensor, start: tensor, step: tensor, heads: tensor, IN_PIECES: constexpr) -> tensor:
    if IN_PIECES:
        return first + (start + step) * (gl.cdiv(heads, 16) * PARTIAL_UNIT)
    else:
        # The first worker left its second partial result, the others their first. Steps add constants.
        pair = first + start * (2 * PARTIAL_SIZE) + ((step == 0) & (start == 0)) * PARTIAL_SIZE
        return pair + step * (2 * PARTIAL_SIZE)


@gluon.jit
def _per_quad(x: tensor) -> tensor:
    return gl.convert_layout(gl.join(x, x).reshape([x.shape[0], 128, 4]), QUADS, assert_trivial=True)


@gluon.jit
def merge_partials(
    merges: tensor,
    bounds: gl.tuple,
    outputs: Outputs,
    workers: tensor,
    even_parts: tensor,
    HAS_MAX_LOGITS: constexpr,
    IN_BASE_2: constexpr,
    IN_PIECES: constexpr,
    PARTS: constexpr,
    RUNS: constexpr,
    OVERLAPS: constexpr,
) -> None:
    """A program merges RUNS runs of channels of 16 heads of one entry of `merges`, PARTS parts at a time.

    Given a round's `bounds`, programs take its entries in turn.
    """
    _, thread, side = _axes(PARTS, HEADS)
    results = results_of(outputs)
    sinks = read_sinks(results, _head(thread, side))
    if OVERLAPS:
        run("griddepcontrol.wait;", "=r", ())
    if len(bounds) == 1:
        if OVERLAPS:
            run("griddepcontrol.launch_dependents;", "=r", ())
        # The first entry is read before it is known to exist, so that the two loads overlap.
        entry, count = _entry(merges, gl.program_id(2)), gl.load(bounds[0] + 2)
        for number in range(gl.program_id(2), count, gl.num_programs(2)):
            following = _entry(merges, gl.minimum(number + gl.num_programs(2), count - 1))
            _merge(results, entry, sinks, workers, HAS_MAX_LOGITS, IN_BASE_2, IN_PIECES, PARTS, RUNS)
            entry = following
    else:
        # The smallest calls are cut evenly, and would notice the wait for the entry.
        entry = gl.program_id(2), gl.program_id(2) * even_parts, even_parts - 1
        if even_parts == 0:
            entry = _entry(merges, gl.program_id(2))
        if entry[2] > 0:
            _merge(results, entry, sinks, workers, HAS_MAX_LOGITS, IN_BASE_2, IN_PIECES, PARTS, RUNS)


@gluon.jit
def _entry(merges: tensor, number: tensor) -> gl.tuple:
    entry = merges + 3 * number
    return gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)


@gluon.jit
def _head(thread: tensor, side: tensor) -> tensor:
    return gl.program_id(1) * 16 + thread // 4 % 8 + 8 * side


@gluon.jit
def _merge(
    results: Results,
    entry: gl.tuple,
    sinks: tensor,
    workers: tensor,
    HAS_MAX_LOGITS: constexpr,
    IN_BASE_2: constexpr,
    IN_PIECES: constexpr,
    PARTS: constexpr,
    RUNS: constexpr,
) -> None:
    query, first, followers = entry
    first_run, group, heads = gl.program_id(0) * RUNS, gl.program_id(1), results.heads
    step, thread, side = _axes(PARTS, HEADS)
    quad_step, quad, element = _axes(PARTS, QUADS)
    head = _head(thread, side)
    if IN_PIECES:
        partials = results.partials + (first * gl.cdiv(heads, 16) + group // 4 * 4) * PARTIAL_UNIT
    else:
        partials = results.partials + (group // 4 * workers + first) * (2 * PARTIAL_SIZE)
    stats = partials + (group % 4 * 16 + thread // 4 % 8 * 2 + side)
    values = partials + (PARTIAL_STATS + group % 4 * (16 * 512) + first_run * 512 + quad * 4 + element)
    base = gl.full_like(sinks, NO_BASE)
    top = gl.full_like(sinks, float("-inf"))
    total = gl.zeros_like(sinks)
    merged = (_per_quad(total),) * RUNS
    for start in range(0, followers + 1, PARTS):
        outs, quads = (), _parts(values, start, quad_step, heads, IN_PIECES)
        for i in gl.static_range(RUNS):
            outs += (gl.load(quads + i * 512, quad_step <= followers - start, 0.0),)
        present = step <= followers - start
        logs = gl.load(_parts(stats, start, step, heads, IN_PIECES), present, float("-inf"))
        if HAS_MAX_LOGITS:
            tops = gl.load(_parts(stats, start, step, heads, IN_PIECES) + 64, present, float("-inf"))
            top = gl.maximum(top, gl.max(tops, 0, keep_dims=True))
        new_base = gl.maximum(base, gl.max(logs, 0, keep_dims=True))
        carry, weights = gl.exp2(base - new_base), gl.exp2(logs - new_base)
        base = new_base
        total = total * carry + gl.sum(weights, 0, keep_dims=True)
        updated = ()
        for i in gl.static_range(RUNS):
            updated += (merged[i] * _per_quad(carry) + gl.sum(outs[i] * _per_quad(weights), 0, keep_dims=True),)
        merged = updated

    leads = (head < heads) & (thread // 32 + thread % 4 + first_run == 0)
    normaliser = _per_quad(conclude(results, query, head, sinks, top, base, total, leads, HAS_MAX_LOGITS, IN_BASE_2))
    quad_head = group * 16 + quad // 4 % 8 + element // 2 * 8
    channel = first_run * RUN_CHANNELS + quad // 32 * 8 + quad % 4 * 2 + element % 2
    for i in gl.static_range(RUNS):
        targets = token_start(results, query) + (quad_head * 512 + channel + i * RUN_CHANNELS)
        gl.store(targets, merged[i] * normaliser, quad_head < heads)
