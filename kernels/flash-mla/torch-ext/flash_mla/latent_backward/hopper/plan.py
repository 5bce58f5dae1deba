"""Which calls the Hopper kernels of sparse prefill's gradients take, and their launches."""

from ..._runtime import Descriptor, Device, Operand, Options, Plan, Strided, varying
from ...latent.hopper.memory import PANELS
from ...latent.hopper.plan import unreachable
from ..gradients import SLABS
from ..launches import Backward, add_by_atomics, block_heads, count_passes, plan_rounds
from ..rounds import KEY_BLOCK, Round
from .protocol import HEADS
from .scatter import scatter_slab
from .weights import weigh_token


def declines(call: Backward, device: Device) -> str | None:
    return unreachable(call.q, [("kv", call.kv)])


def build(plan: Plan, call: Backward) -> None:
    heads = block_heads(call, plan.device)
    plan_rounds(plan, call, max(heads, 64), _fill_round, _scatter_round if heads == HEADS.value else add_by_atomics)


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


def _scatter_round(plan: Plan, call: Backward, current: Round, tokens: int) -> None:
    plan.launch(
        scatter_slab,
        (tokens * (current.padded_heads // HEADS.value * SLABS.value), count_passes(call)),
        Options(warps=4, registers=168),
        tiles=Descriptor(current.scratch.view(-1, KEY_BLOCK.value), [HEADS.value, KEY_BLOCK.value], PANELS.value),
        current=varying(current),
        scale=call.scale,
        q=_in_eights(call.q),
        grad=call.grad,
        dkv=call.dkv,
        HEAD_DIM=call.q.shape[2],
    )
