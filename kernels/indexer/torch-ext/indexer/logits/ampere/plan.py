"""The calls that the kernel takes, and its launch."""

import torch

from ..._runtime import Device, Options, Plan, Strided, varying
from ..persistent.pages import Pages
from ..persistent.queries import Rows
from ..persistent.schedule import Work
from ..persistent.team import arrange, unsuited
from ..scoring import Form, Scoring
from .kernel import score_by_warps

# The heads then take half of a thread's 255 registers.
_MOST_COLUMNS = 64
_WARPS_ON_A_MULTIPROCESSOR = 8


def declines(call: Scoring, device: Device) -> str | None:
    if device.capability >= 89:
        return f"an {device.arch} has FP8 products, which the portable path uses"
    return unsuited(call, _MOST_COLUMNS)


def build(plan: Plan, call: Scoring) -> None:
    team = arrange(call, _MOST_COLUMNS, 32, 1)
    plan.launch(
        score_by_warps,
        (_WARPS_ON_A_MULTIPROCESSOR // team.units * plan.device.multiprocessors,),
        Options(warps=team.units),
        keys=Strided(call.keys.view(torch.uint8), (varying(call.keys.stride(0)), call.keys.stride(1))),
        pages=Pages.of(call),
        rows=Rows.of(call),
        work=Work.of(call, team),
        FORM=Form.of(call),
        TEAM=team,
    )
