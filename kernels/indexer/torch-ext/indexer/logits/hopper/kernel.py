"""A program finds its share, and then divides into one warp that loads and the warpgroups that score."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..._runtime.gluon import address_of
from ..._runtime.ptx import run
from ..persistent.pages import Pages
from ..persistent.queries import Rows
from ..persistent.schedule import Work, find_share
from .loader import fetch_descriptor, load
from .protocol import initialise
from .scorer import score


@gluon.jit
def score_share(
    keys: tensor_descriptor, pages: Pages, rows: Rows, work: Work, FORM: constexpr, TEAM: constexpr, RING: constexpr
) -> None:
    """`keys` must be the first parameter, where the loader's PTX finds it."""
    buffer = gl.allocate_shared_memory(gl.uint8, [RING.kibibytes, 8, 128], gl.NVMMASharedLayout(128, 8, rank=2))
    memory = address_of(buffer, 0)
    fetch_descriptor()
    initialise(memory, RING)
    run("griddepcontrol.wait;", "=r,~{memory}", ())
    share = find_share(work, FORM, TEAM)
    gl.warp_specialize(
        [
            (score, (memory, work, share, rows, FORM, TEAM, RING)),
            (load, (memory, work, share, pages, FORM, TEAM, RING)),
        ],
        [1],
        [32 if TEAM.units == 4 else 40],  # the loader's registers; four warpgroups need all the others
    )
    buffer._keep_alive()  # only PTX uses it
