"""The calls that the kernel takes, and its launch."""

import torch
from triton.experimental.gluon import language as gl

from ..._runtime import Descriptor, Device, Options, Plan
from ..persistent.pages import Pages
from ..persistent.queries import Rows
from ..persistent.schedule import Work
from ..persistent.team import CHANNELS, Team, arrange, unsuited
from ..scoring import Form, Scoring
from .kernel import score_share
from .memory import lay_out

_MOST_COLUMNS = 128
_SWIZZLED_ROWS = 8
_REGISTERS = 65536  # of a multiprocessor


def declines(call: Scoring, device: Device) -> str | None:
    pages, page_size, _ = call.keys.shape
    if reason := unsuited(call, _MOST_COLUMNS):
        return reason
    if call.table is not None and (pages == 0 or page_size % _SWIZZLED_ROWS):
        return f"kv_cache has {pages} pages of {page_size} keys, not some with a multiple of {_SWIZZLED_ROWS}"
    if (page_size > 1 and call.keys.stride(1) == 0) or (pages > 1 and call.keys.stride(0) == 0):
        return "one of the keys' strides is 0"
    return None


def _programs_on_a_multiprocessor(team: Team) -> int:
    """As many as their registers allow. One request has too few keys to repay a third program's start."""
    return 1 if team.units > 1 else 3 if team.sets * team.columns <= 64 and not team.is_alone else 2


def build(plan: Plan, call: Scoring) -> None:
    # Four warpgroups keep the tensor cores busiest. Decode, which is bound by memory, makes do with half as many.
    form, team = Form.of(call), arrange(call, _MOST_COLUMNS, 128, 1 if call.table is None else 2)
    sharing, keys = _programs_on_a_multiprocessor(team), call.keys.view(torch.uint8)
    ring = lay_out(team, form.page_size, sharing)
    # TMA reads every stride, even of a dimension of one.
    row_stride = keys.stride(1) if keys.shape[1] > 1 else CHANNELS.value
    page_stride = keys.stride(0) if keys.shape[0] > 1 else keys.shape[1] * row_stride
    keys = keys.as_strided(keys.shape, (page_stride, row_stride, 1))
    threads = 128 * (team.units + 1)  # the loader's warp counts as four
    plan.launch(
        score_share,
        (sharing * plan.device.multiprocessors,),
        Options(warps=4 * team.units, registers=_REGISTERS // (sharing * threads) // 8 * 8, overlaps=True),
        keys=Descriptor(keys, [1, ring.box, CHANNELS.value], gl.NVMMASharedLayout(128, 8, rank=3)),
        pages=Pages.of(call),
        rows=Rows.of(call),
        work=Work.of(call, team),
        FORM=form,
        TEAM=team,
        RING=ring,
    )
