"""A job is 128 columns of one tile. Programs take them in turn, and read each one's group a job ahead."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor

from ...product.hopper.fragments import LINES
from ..sorting import Group, Order, group_at


class Jobs(NamedTuple):
    tiles: Any
    count: Any
    across: Any  # of a tile


@gluon.jit
def jobs_of(order: Order, columns: tensor) -> Jobs:
    across = gl.cdiv(columns, LINES)
    return Jobs(order.tiles, gl.load(order.count) * across, across.to(gl.uint32))


@gluon.jit
def first_group(jobs: Jobs) -> Group:
    """The grid has no more programs than the table has room for, so this need not wait for the count."""
    return group_at(jobs.tiles, (gl.program_id(0).to(gl.uint32) // jobs.across).to(gl.int32))


@gluon.jit
def next_group(jobs: Jobs, number: tensor) -> Group:
    following = gl.minimum(number + gl.num_programs(0), jobs.count - 1)
    return group_at(jobs.tiles, (following.to(gl.uint32) // jobs.across).to(gl.int32))


@gluon.jit
def column_tile(jobs: Jobs, number: tensor) -> tensor:
    return (number.to(gl.uint32) % jobs.across).to(gl.int32)
