"""Which program scores which keys.

The groups of queries are laid end to end as cells: one for the cost of starting, and then one for each tile of keys.
Each program takes an equal share. It finds that from the call's own ranges, so there is no schedule to go stale.

A group's tiles are counted from its first and last query alone, which is exact for causal ranges. Whoever has its last
cell also takes any tiles beyond that count.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import cdiv, varying
from ..._runtime.ptx import running_sum, uniform
from ..ranges import range_of
from ..scoring import Ranges, Scoring
from .team import KEYS, Team

_NEVER = constexpr(2**31 - 1)


class Work(NamedTuple):
    ranges: Ranges
    groups: Any
    groups_of_a_request: Any

    @classmethod
    def of(cls, call: Scoring, team: Team) -> "Work":
        each = cdiv(call.q.shape[1], team.queries)
        # Decode nearly always has one, which then needs no division.
        return cls(Ranges.of(call), varying(call.q.shape[0] * each), varying(each) if call.table is None else each)


class Share(NamedTuple):
    """From a tile of one group, up to a tile of another."""

    first_group: Any
    first_tile: Any
    last_group: Any
    end_tile: Any


@gluon.jit
def queries_of(work: Work, group: tensor, FORM: constexpr, TEAM: constexpr) -> gl.tuple:
    """The request, and the first token."""
    request = group // work.groups_of_a_request if FORM.has_table else group * 0
    return request, (group - request * work.groups_of_a_request) * TEAM.queries


@gluon.jit
def _tiled(start: tensor, end: tensor, FORM: constexpr) -> gl.tuple:
    """The first tile's first key, and the number of tiles. A tile begins where pages allow and stores are aligned."""
    ALIGNMENT: constexpr = KEYS if FORM.has_table else (1 if FORM.shifts else 32)
    first = gl.minimum(start, end) & -ALIGNMENT
    return first, (end - first + (KEYS - 1)) >> 6


@gluon.jit
def _cells_from(work: Work, first_group: tensor, FORM: constexpr, TEAM: constexpr) -> tensor:
    group = first_group + gl.arange(0, 64 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    exists = group < work.groups
    request, token = queries_of(work, group, FORM, TEAM)
    start, end = range_of(work.ranges, request, token, exists, FORM)
    if TEAM.queries > 1:
        last_token = gl.minimum(token + TEAM.queries, work.ranges.tokens) - 1
        last_start, last_end = range_of(work.ranges, request, last_token, exists, FORM)
        start = gl.minimum(gl.where(end > 0, start, _NEVER), gl.where(last_end > 0, last_start, _NEVER))
        end = gl.maximum(end, last_end)
    return gl.where(exists, _tiled(start, end, FORM)[1] + 1, 0)


@gluon.jit
def _boundary(program: tensor, total: tensor) -> tensor:
    least = (total.to(gl.uint32) // gl.num_programs(0).to(gl.uint32)).to(gl.int32)
    return least * program + gl.minimum(total - least * gl.num_programs(0), program)


@gluon.jit
def _add_four(a: tensor, b: tensor, c: tensor, d: tensor, e: tensor, f: tensor, g: tensor, h: tensor) -> gl.tuple:
    return a + e, b + f, c + g, d + h


@gluon.jit
def _search(work: Work, FORM: constexpr, TEAM: constexpr) -> Share:
    cells = _cells_from(work, 0, FORM, TEAM)
    AT_ONCE: constexpr = cells.shape[0]
    all_cells = cells
    for group in range(AT_ONCE, work.groups, AT_ONCE):
        all_cells += _cells_from(work, group, FORM, TEAM)
    total = gl.sum(all_cells, 0)
    first, end = _boundary(gl.program_id(0), total), _boundary(gl.program_id(0) + 1, total)
    first_group, last_group, group = 0, 0, 0
    while (last_group == group) & (group < work.groups):
        if group > 0:
            cells = _cells_from(work, group, FORM, TEAM)
        reached = running_sum(cells)
        before_first = ((reached <= first) & (first_group == group)).to(gl.int32)
        before_end = (reached <= end).to(gl.int32)
        passed = gl.reduce((before_first, before_first * cells, before_end, before_end * cells), 0, _add_four)
        first_group, first = first_group + passed[0], first - passed[1]
        last_group, end = last_group + passed[2], end - passed[3]
        group += AT_ONCE
    first_tile, end_tile = gl.maximum(first - 1, 0), gl.maximum(end - 1, 0)
    takes_none = (end_tile == 0) | (last_group >= work.groups)
    last_group = gl.minimum(last_group, work.groups) - takes_none.to(gl.int32)
    return Share(uniform(first_group), first_tile, uniform(last_group), gl.where(takes_none, _NEVER, end_tile))


@gluon.jit
def find_share(work: Work, FORM: constexpr, TEAM: constexpr) -> Share:
    """A lone group is divided in `own_keys`, which spares a short call the search."""
    if TEAM.is_alone:
        zero = gl.to_tensor(0)
        return Share(zero, zero, zero, zero)
    else:
        return _search(work, FORM, TEAM)


@gluon.jit
def own_keys(work: Work, share: Share, group: tensor, FORM: constexpr, TEAM: constexpr) -> gl.tuple:
    """This program's first key in a group, its number of tiles, and the end of the group's keys."""
    request, first_token = queries_of(work, group, FORM, TEAM)
    token = first_token + gl.arange(0, TEAM.queries, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    starts, ends = range_of(work.ranges, request, token, token >= 0, FORM)
    end = gl.max(ends, 0)
    first, tiles = _tiled(gl.min(gl.where(ends > 0, starts, _NEVER), 0), end, FORM)
    if TEAM.is_alone:
        skipped, tiles = _boundary(gl.program_id(0), tiles), _boundary(gl.program_id(0) + 1, tiles)
    else:
        skipped = gl.minimum(gl.where(group == share.first_group, share.first_tile, 0), tiles)
        tiles = gl.minimum(gl.where(group == share.last_group, share.end_tile, _NEVER), tiles)
    return uniform(first + skipped * KEYS), uniform(tiles - skipped), end
