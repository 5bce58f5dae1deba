"""Which calls the Gluon kernel takes, and its launch."""

from ..._runtime import Device, Options, Plan
from ..calls import Selection
from ..rows import arguments_of
from .kernel import select_by_sample
from .memory import Form

_MOST_K = 4096
_REGISTERS = 64  # so that a multiprocessor holds 32 warps


def declines(call: Selection, device: Device) -> str | None:
    if call.out.shape[1] > _MOST_K:
        return f"k is {call.out.shape[1]}, over {_MOST_K}"
    if call.scores.stride(1) != 1:
        return "the scores of a row are not contiguous"
    return None


def add_launch(plan: Plan, call: Selection, warps: int, form: Form) -> None:
    rows, k = call.out.shape
    options = Options(warps, registers=_REGISTERS, overlaps=form.is_hopper, cluster=form.parts)
    if k:
        plan.launch(select_by_sample, (rows,), options, **arguments_of(call), FORM=form)
