"""The persistent latent-attention kernel that prefill and both decodes share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr

from ..._runtime.ptx import run
from ..persistent.results import Outputs, results_of
from ..persistent.schedule import Schedule, await_round, first_place
from ..persistent.sources import Queries
from .accumulator import accumulate
from .loader import load
from .memory import allocate, barriers_address
from .protocol import ACCUMULATOR_WARPS, SCORER_WARPS, initialise
from .scorer import score
from .softmax import Scales, with_descales


@gluon.jit
def latent_attention(
    queries: Queries,
    scopes: gl.tuple,
    scales: Scales,
    descales: gl.tuple,
    outputs: Outputs,
    schedule: Schedule,
    VARIANT: constexpr,
) -> None:
    """`scopes` holds one or two `ListedKeys`, or in dense decode one `PagedKeys`."""
    if len(descales) == 2:
        scales = with_descales(scales, descales)
    if VARIANT.splits:
        # The merge may be scheduled now; it waits for this grid before it reads.
        run("griddepcontrol.launch_dependents;", "=r", ())
    await_round(schedule.pieces)
    schedule, place = first_place(schedule, scopes, queries.tokens, VARIANT)

    pipe = allocate(queries.data.dtype.element_ty, VARIANT)
    initialise(barriers_address(pipe, VARIANT))
    results = results_of(outputs)
    if len(descales) == 2:  # for the widened queries
        run("griddepcontrol.wait;", "=r", ())
    # Four warpgroups share 512 registers a thread. The loader is the default partition, which
    # reads arguments from the constant bank and so gets by on the 24 or 32 that are left.
    gl.warp_specialize(
        [
            (load, (pipe, queries, scopes, schedule, place, VARIANT)),
            (score, (pipe, results, scales, VARIANT)),
            (accumulate, (pipe, results, VARIANT)),
        ],
        [SCORER_WARPS, ACCUMULATOR_WARPS],
        [168 if VARIANT.has_rope else 160, 160],
    )
