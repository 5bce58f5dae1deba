"""Which calls the Hopper kernels of sparse prefill's gradients take, and their launches."""

from ..._runtime import Descriptor, Device, Operand, Options, Plan, Strided, cdiv, varying
from ...latent.hopper.memory import PANELS
from ...latent.persistent.reach import unreachable
from ..launches import Backward, cut_rounds
from ..rounds import KEY_BLOCK, Round
from .keys import scatter_tokens
from .queries import sum_query_gradient
from .scatterer import Work
from .weights import weigh_token

_VISITS_TO_PREFETCH = 4  # to a key, on average, while each program takes one token


def declines(call: Backward, device: Device) -> str | None:
    return unreachable(call.q, [("kv", call.kv)])


def build(plan: Plan, call: Backward) -> None:
    heads = 64 if call.q.shape[1] <= 64 else 128
    wants_q, wants_kv = bool(call.dq.numel() > 0), bool(call.dkv.numel() > 0)
    for current, tokens in cut_rounds(plan, call, heads):
        tiles = tokens * (current.padded_heads // heads)
        _weigh(plan, call, current, tiles, heads)
        if wants_kv:
            _scatter(plan, call, current, tiles, heads)
        if wants_q:
            _sum(plan, call, current, tiles, heads, overlaps=wants_kv)


def _in_eights(x: Operand) -> Strided:
    """With strides that count 8 channels, which shows the compiler their alignment without specialising on them."""
    return Strided(x, varying(tuple(stride // 8 for stride in x.stride()[:-1])))


def _weigh(plan: Plan, call: Backward, current: Round, tiles: int, heads: int) -> None:
    plan.launch(
        weigh_token,
        (tiles,),
        Options(warps=4, registers=168 if heads == 128 else 232),
        current=varying(current),
        scale=call.scale,
        q=_in_eights(call.q),
        kv=_in_eights(call.kv),
        given=call.lines,
        PANEL_COUNT=call.q.shape[2] // 64,
        WEIGHERS=heads // 64,
    )


def _scatter(plan: Plan, call: Backward, current: Round, tiles: int, heads: int) -> None:
    """Each program gets as many items as the next. Multiprocessors that are left over start on q's gradient."""
    multiprocessors = plan.device.multiprocessors
    passes = multiprocessors // tiles if tiles < multiprocessors else 1
    programs = cdiv(tiles * passes, cdiv(tiles * passes, multiprocessors))
    is_dense = tiles >= multiprocessors and programs * call.indices.shape[1] >= _VISITS_TO_PREFETCH * call.kv.shape[0]
    plan.launch(
        scatter_tokens,
        (programs,),
        Options(warps=4, registers=168),
        scratch=Descriptor(current.scratch.view(-1, KEY_BLOCK.value), [heads, KEY_BLOCK.value], PANELS.value),
        work=varying(Work(current, tiles, passes)),
        scale=call.scale,
        q=_in_eights(call.q),
        grad=call.lines.grad,
        dkv=call.dkv,
        prefetched=varying(call.dkv.numel() // programs if is_dense else 0),
        HEAD_DIM=call.q.shape[2],
    )


def _sum(plan: Plan, call: Backward, current: Round, tiles: int, heads: int, overlaps: bool) -> None:
    plan.launch(
        sum_query_gradient,
        (2 * tiles,),
        Options(warps=4, registers=168, overlaps=overlaps),
        current=varying(current),
        scale=call.scale,
        kv=_in_eights(call.kv),
        dq=call.dq,
        HEAD_DIM=call.q.shape[2],
        HEADS=heads,
    )
