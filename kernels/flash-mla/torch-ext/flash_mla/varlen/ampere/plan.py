"""Which calls the warp-level kernels of variable-length attention take, and their tiles."""

from typing import Any

from ..._runtime import Device, Plan, is_aligned
from ..calls import Backward, Forward
from ..launches import Tiles, Tuned, plan_attention, plan_gradients, widths_of
from . import paired
from .kernels import attend_queries, count_stages, differentiate_keys, differentiate_queries

_REGISTERS = 216  # of a thread's, for sums, scores and own tensors
_WIDEST_IN_TWO_PASSES = 192  # the keys' pass then has registers for both of its own tensors


def declines(work: Forward | Backward, device: Device) -> str | None:
    if device.arch.startswith(("sm_10", "sm_11")):
        return "the portable path reaches this card's larger tensor-core instructions"
    for name, x in zip("qkv", work.call[:3], strict=True):
        if x.shape[2] % 8 != 0 or not is_aligned(x):
            return f"the rows of {name} do not start and end on multiples of 16 bytes"
    return None


def build(plan: Plan, work: Forward | Backward) -> None:
    keys, values = widths_of(work.call)
    both = keys + values
    if isinstance(work, Forward):
        # Two programs must fit on a multiprocessor.
        has_room = both <= 256 and 2 * (count_stages(64) * 64 * 2 * both + 1024) <= plan.device.shared_memory
        plan_attention(plan, work, _tuned(attend_queries, 64 if has_room else 32 if both <= 448 else 16, values, keys))
        return
    step = 64 if both <= 128 else 32 if both <= 320 else 16
    passes = [(both, keys, values)] if both <= 320 else [(keys, keys, values), (values, keys)]
    of_keys = [_tuned(differentiate_keys, step, *widths) for widths in passes]
    if keys > _WIDEST_IN_TWO_PASSES and work.call.k.shape[2] == work.call.v.shape[2]:
        of_keys = [Tuned(paired.differentiate_keys_in_pairs, Tiles(64, 16, paired.WARPS, 1), {"STAGES": 3})]
    plan_gradients(plan, work, _tuned(differentiate_queries, step, keys, keys, values), of_keys)


def _tuned(kernel: Any, step: int, sums: int, *own: int) -> Tuned:
    """Given their widths, as many own tensors stay in registers as can: shared memory's bandwidth sets the pace."""
    room = _REGISTERS - sums // 2 - 3 * step // 2
    resident = sum(sum(own[: last + 1]) // 4 <= room for last in range(len(own)))
    return Tuned(kernel, Tiles(64, step, 4, 1), {"RESIDENT": resident})
