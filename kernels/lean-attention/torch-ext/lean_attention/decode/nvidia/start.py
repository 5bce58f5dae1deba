"""How both of the Gluon kernels begin."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import run
from ..arguments import Partials
from ..results import forget_record
from ..schedule import Schedule, Work, divide_cells, first_segment


@gluon.jit
def await_inputs() -> None:
    """A listing of slots may still be running. The merge reads its `indptr` at once, so it may start only after."""
    run("griddepcontrol.wait; griddepcontrol.launch_dependents;", "=r,~{memory}", ())


@gluon.jit
def begin(indptr: tensor, partials: Partials, work: Work) -> Any:
    """The schedule's span and share, and the first segment."""
    WARPS: constexpr = gl.num_warps()
    forget_record(partials, work)
    span, share = divide_cells(indptr, work)
    lanes = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    return span, share, first_segment(Schedule(indptr, work, span, share), lanes)
