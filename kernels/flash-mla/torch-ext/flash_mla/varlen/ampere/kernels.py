"""Variable-length attention and its gradients. A program owns a tile of one side and steps through the other.

Each gradient has one owner, so there are no atomics and runs repeat bitwise. The first RESIDENT of a program's own
tensors stay in registers, where Triton would read them from shared memory again at every step.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..._runtime import Strided
from ..._runtime.gluon import sync_warps
from ..pieces import Rows, contiguous
from ..places import (
    Place,
    Tiling,
    count_heads,
    hide,
    hides_keys,
    locate,
    next_turn,
    own_part,
    queries_at,
    query_rows,
    share_of,
    turn_at,
)
from ..sequences import LOG2E, keys_seen, queries_seeing
from ..softmax import finish, split_scale, weigh
from ..statistics import load_statistics
from .products import (
    add_weighted,
    as_operands,
    at,
    dot_rows,
    line_layout,
    new_stages,
    new_statistics,
    product_layout,
    start_statistics,
    start_tile,
    store_totals,
    zero_totals,
)


class Walk(NamedTuple):
    """A tile of queries' way through its keys, from the diagonal backwards."""

    sources: gl.tuple  # k and v
    stages: gl.tuple
    head: tensor
    start: tensor
    seen: tensor
    begin: tensor  # this program's steps
    end: tensor


@gluon.constexpr_function
def count_stages(step: int) -> int:
    """A step of 16 is shorter than a load from L2."""
    return 3 if step == 16 else 2


@gluon.jit
def _lines(ROWS: constexpr) -> tensor:
    return gl.arange(0, ROWS, gl.SliceLayout(1, line_layout(gl.num_warps())))


@gluon.jit
def _along(AXIS: constexpr, SIZE: constexpr) -> tensor:
    """The numbers of a product's rows, or of its columns."""
    return gl.arange(0, SIZE, gl.SliceLayout(1 - AXIS, product_layout(gl.num_warps())))


@gluon.jit
def _load_own(sources: gl.tuple, rows: Rows, KEYS: constexpr, VALUES: constexpr, RESIDENT: constexpr) -> gl.tuple:
    OWN: constexpr = rows.offsets.shape[0]
    first = at(new_stages(sources[0], 1, OWN, KEYS), 0)
    start_tile(first, sources[0], rows, KEYS.dim)
    second = ()
    if len(sources) == 2:
        second = at(new_stages(sources[1], 1, OWN, VALUES), 0)
        start_tile(second, sources[1], rows, VALUES.dim)
    async_copy.commit_group()
    async_copy.wait_group(0)
    sync_warps()
    return as_operands(first, RESIDENT > 0), as_operands(second, RESIDENT > 1)


@gluon.jit
def _keys_at(walk: Walk, step: tensor, offsets: tensor) -> Rows:
    return Rows(walk.head, walk.start, walk.seen - (step + 1) * offsets.shape[0], offsets)


@gluon.jit
def _start_keys(walk: Walk, step: tensor, KEYS: constexpr, VALUES: constexpr) -> None:
    STAGES: constexpr = walk.stages[0][0].shape[0]
    if step < walk.end:
        rows = _keys_at(walk, step, _lines(walk.stages[0][0].shape[1]))
        start_tile(at(walk.stages[0], step % STAGES), walk.sources[0], rows, KEYS.dim)
        start_tile(at(walk.stages[1], step % STAGES), walk.sources[1], rows, VALUES.dim)
    async_copy.commit_group()


@gluon.jit
def _start_walk(
    tiling: Tiling,
    place: Place,
    sources: gl.tuple,
    KEYS: constexpr,
    VALUES: constexpr,
    STEP: constexpr,
) -> Walk:
    STAGES: constexpr = count_stages(STEP)
    stages = new_stages(sources[0], STAGES, STEP, KEYS), new_stages(sources[1], STAGES, STEP, VALUES)
    seen = keys_seen(place.sequence, place.first, tiling.span)
    begin, end = share_of(gl.cdiv(seen, STEP))
    walk = Walk(sources, stages, place.head // tiling.sequences.group, place.sequence.k_start, seen, begin, end)
    for i in gl.static_range(STAGES - 1):
        _start_keys(walk, begin + i, KEYS, VALUES)
    return walk


@gluon.jit
def _take_step(walk: Walk, step: tensor, KEYS: constexpr, VALUES: constexpr) -> gl.tuple:
    """Its keys, its values, and their rows as a product's columns."""
    STAGES: constexpr = walk.stages[0][0].shape[0]
    async_copy.wait_group(STAGES - 2)
    sync_warps()
    _start_keys(walk, step + (STAGES - 1), KEYS, VALUES)
    rows = _keys_at(walk, step, _along(1, walk.stages[0][0].shape[1]))
    return at(walk.stages[0], step % STAGES), at(walk.stages[1], step % STAGES), rows


@gluon.jit
def attend_queries(
    tiling: Tiling,
    q: Strided,
    k: Strided,
    v: Strided,
    scale: tensor,
    out: tensor,
    lse: tensor,
    KEYS: constexpr,
    VALUES: constexpr,
    OWN: constexpr,
    STEP: constexpr,
    RESIDENT: constexpr,
) -> None:
    place = locate(tiling, False)
    if place.first + tiling.span <= 0:
        return
    lines, own = query_rows(tiling, place, _lines(OWN)), query_rows(tiling, place, _along(0, OWN))
    queries, _ = _load_own((q,), lines, KEYS, VALUES, RESIDENT)
    walk = _start_walk(tiling, place, (k, v), KEYS, VALUES, STEP)
    total, weighted = gl.zeros_like(own.offsets, dtype=gl.float32), zero_totals(OWN, VALUES)
    maximum = total + float("-inf")
    early_scale, late_scale = split_scale(scale)
    for step in range(walk.begin, walk.end):
        keys, values, others = _take_step(walk, step, KEYS, VALUES)
        scores = dot_rows(queries, keys)
        if hides_keys(place, others.first, STEP) | (scale <= 0):
            scores = hide(scores * early_scale, place, own, others, False)
        weights, maximum, total, weighted = weigh(scores, late_scale, maximum, total, weighted)
        weighted = add_weighted(weighted, weights, values)
    factor = finish(lse, tiling, own, maximum * late_scale, total)
    store_totals(own_part(out, tiling, tiling.sequences.total_q, VALUES.dim), lines, weighted, factor, VALUES.dim)


@gluon.jit
def differentiate_queries(
    tiling: Tiling,
    q: Strided,
    k: Strided,
    v: Strided,
    scale: tensor,
    grad: tensor,
    statistics: tensor,
    dq: tensor,
    KEYS: constexpr,
    VALUES: constexpr,
    OWN: constexpr,
    STEP: constexpr,
    RESIDENT: constexpr,
) -> None:
    place = locate(tiling, False)
    if place.first + tiling.span <= 0:
        return
    lines, own = query_rows(tiling, place, _lines(OWN)), query_rows(tiling, place, _along(0, OWN))
    logs, deltas = load_statistics(statistics, tiling.sequences.total_q, own)
    queries, grads = _load_own((q, contiguous(grad, count_heads(tiling), VALUES.dim)), lines, KEYS, VALUES, RESIDENT)
    walk = _start_walk(tiling, place, (k, v), KEYS, VALUES, STEP)
    totals = zero_totals(OWN, KEYS)
    for step in range(walk.begin, walk.end):
        keys, values, others = _take_step(walk, step, KEYS, VALUES)
        exponents = dot_rows(queries, keys) * (scale * LOG2E) - logs[:, None]
        if hides_keys(place, others.first, STEP):
            exponents = hide(exponents, place, own, others, False)
        products = dot_rows(grads, values)
        totals = add_weighted(totals, gl.exp2(exponents) * (products - deltas[:, None]), keys)
    store_totals(own_part(dq, tiling, tiling.sequences.total_q, KEYS.dim), lines, totals, scale, KEYS.dim)


@gluon.jit
def _start_queries(
    stages: gl.tuple, sources: gl.tuple, tiling: Tiling, place: Place, turn: gl.tuple, stage: tensor,
    KEYS: constexpr, VALUES: constexpr,
) -> None:  # fmt: skip
    rows = queries_at(tiling, place, turn, _lines(stages[0][0].shape[1]))
    start_tile(at(stages[0], stage), sources[0], rows, KEYS.dim)
    start_tile(at(stages[1], stage), sources[1], rows, VALUES.dim)
    start_statistics(stages[2].index(stage), sources[2], tiling.sequences.total_q, rows)


@gluon.jit
def differentiate_keys(
    tiling: Tiling,
    q: Strided,
    k: Strided,
    v: Strided,
    scale: tensor,
    grad: tensor,
    statistics: tensor,
    dk: tensor,
    dv: tensor,
    KEYS: constexpr,
    VALUES: constexpr,
    OWN: constexpr,
    STEP: constexpr,
    RESIDENT: constexpr,
) -> None:
    """Scores are transposed: a row is a key. One of `dk` and `dv` may be None."""
    STAGES: constexpr = count_stages(STEP)
    place = locate(tiling, True)
    sequence, kv_head, first = place
    if first + OWN <= 0:
        return
    lines, group = Rows(kv_head, sequence.k_start, first, _lines(OWN)), tiling.sequences.group
    keys, values = _load_own((k,) if dk is None else (k, v), lines, KEYS, VALUES, RESIDENT)
    sources = q, contiguous(grad, count_heads(tiling) * group, VALUES.dim), statistics
    numbers = new_statistics(STAGES, STEP)
    stages = new_stages(q, STAGES, STEP, KEYS), new_stages(q, STAGES, STEP, VALUES), numbers
    lap = gl.cdiv(queries_seeing(sequence, first), STEP)
    begin, end = share_of(lap * group)
    turn = turn_at(begin, lap)
    coming = turn
    for i in gl.static_range(STAGES - 1):
        if begin + i < end:
            _start_queries(stages, sources, tiling, place, coming, (begin + i) % STAGES, KEYS, VALUES)
        async_copy.commit_group()
        coming = next_turn(coming, lap)
    key_totals, value_totals = zero_totals(OWN, KEYS), zero_totals(OWN, VALUES)
    for step in range(begin, end):
        async_copy.wait_group(STAGES - 2)
        sync_warps()
        if step + (STAGES - 1) < end:
            _start_queries(stages, sources, tiling, place, coming, (step + (STAGES - 1)) % STAGES, KEYS, VALUES)
        async_copy.commit_group()
        queries, grads, both = at(stages[0], step % STAGES), at(stages[1], step % STAGES), numbers.index(step % STAGES)
        others = queries_at(tiling, place, turn, _along(1, STEP))
        COLUMNS: constexpr = others.offsets.type.layout
        exponents = dot_rows(keys, queries) * (scale * LOG2E) - both.slice(0, STEP).load(COLUMNS)[None, :]
        if first + (OWN - 1) > others.first + sequence.reach:
            exponents = hide(exponents, place, others, Rows(kv_head, 0, first, _along(0, OWN)), True)
        weights = gl.exp2(exponents)
        if dk is not None:
            slopes = weights * (dot_rows(values, grads) - both.slice(STEP, STEP).load(COLUMNS)[None, :])
        if dv is not None:
            value_totals = add_weighted(value_totals, weights, grads)
        if dk is not None:
            key_totals = add_weighted(key_totals, slopes, queries)
        turn, coming = next_turn(turn, lap), next_turn(coming, lap)
    if dk is not None:
        store_totals(own_part(dk, tiling, tiling.sequences.total_k, KEYS.dim), lines, key_totals, scale, KEYS.dim)
    if dv is not None:
        store_totals(own_part(dv, tiling, tiling.sequences.total_k, VALUES.dim), lines, value_totals, 1.0, VALUES.dim)
