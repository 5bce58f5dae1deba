"""Which calls the Hopper kernels of sparse prefill's gradients take, and their launches."""

from functools import partial

from ..._runtime import Descriptor, Device, Operand, Options, Plan, Strided, cdiv, varying
from ...latent.hopper.memory import PANELS
from ...latent.persistent.reach import unreachable
from ..gradients import SLABS
from ..launches import RESIDENT_BYTES, Backward, Step, count_passes, parts_to_fit_l2, plan_rounds, query_gradient_alone
from ..rounds import KEY_BLOCK, Round
from .slab import differentiate_slab
from .weights import weigh_token


def declines(call: Backward, device: Device) -> str | None:
    return unreachable(call.q, [("kv", call.kv)])


def build(plan: Plan, call: Backward) -> None:
    # A program that sums q's gradient must see all of a token's keys. So L2 is first spared by running fewer slabs
    # together, although those share their tiles through it, and only then by passes.
    parts = parts_to_fit_l2(call)
    passes = 1 if 4 * call.kv.numel() <= SLABS.value * RESIDENT_BYTES else count_passes(call, cdiv(parts, 2))
    together = SLABS.value if parts <= passes else 2 if parts <= 2 * passes else 1
    wants_q, wants_kv = bool(call.dq.numel() > 0), bool(call.dkv.numel() > 0)
    fuses = wants_q and wants_kv and bool(passes == 1)
    steps: list[Step] = [_fill_round]
    if wants_q and not fuses:
        steps.append(query_gradient_alone)
    if wants_kv:
        steps.append(partial(_differentiate_slabs, together, passes, call.dq if fuses else None))
    plan_rounds(plan, call, 64 if call.q.shape[1] <= 64 else 128, passes, steps)


def _in_eights(x: Operand) -> Strided:
    """With strides that count 8 channels, which shows the compiler their alignment without specialising on them."""
    return Strided(x, varying(tuple(stride // 8 for stride in x.stride()[:-1])))


def _fill_round(plan: Plan, call: Backward, current: Round, tokens: int) -> None:
    weighers = min(current.padded_heads // 64, 2)
    plan.launch(
        weigh_token,
        (tokens * (current.padded_heads // (64 * weighers)),),
        Options(warps=4, registers=168 if weighers == 2 else 232),
        current=varying(current),
        scale=call.scale,
        q=_in_eights(call.q),
        kv=_in_eights(call.kv),
        grad=call.grad,
        coefficients=call.coefficients,
        PANEL_COUNT=call.q.shape[2] // 64,
        WEIGHERS=weighers,
    )


def _differentiate_slabs(
    together: int, passes: int, dq: Operand | None, plan: Plan, call: Backward, current: Round, tokens: int
) -> None:
    heads = min(current.padded_heads, 128)
    plan.launch(
        differentiate_slab,
        (tokens * (current.padded_heads // heads * together), SLABS.value // together, passes),
        Options(warps=4, registers=168),
        scratch=Descriptor(current.scratch.view(-1, KEY_BLOCK.value), [heads, KEY_BLOCK.value], PANELS.value),
        current=varying(current),
        scale=call.scale,
        q=_in_eights(call.q),
        kv=_in_eights(call.kv),
        grad=call.grad,
        dq=dq,
        dkv=call.dkv,
        together=varying(together),
        HEAD_DIM=call.q.shape[2],
    )
