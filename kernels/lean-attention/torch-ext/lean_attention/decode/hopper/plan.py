"""Which calls the Hopper kernels take, and the latent kernel's form."""

from ..._runtime import Device, Options, Plan
from ..arguments import alignment_of, count_tiles
from ..call import Call, Lean, SplitK
from ..nvidia.launches import Choice, add_launches, declined_by_all, declined_by_streaming, streaming
from ..schedule import Tiling
from .latent import protocol
from .latent.kernel import attend_latent

_WHOLE_TOKENS = 256  # with many heads, take no longer than a part and its merge would
_REQUEST_CELLS = 160  # with 64 heads in a tile
_BRIEF_SHARE = 256  # cells


def _is_latent(call: Call) -> bool:
    value_size = call.out.shape[2]
    return call.values_from_keys and value_size in (256, 512) and call.operands.q.shape[2] - value_size in (0, 32, 64)


def declines(call: Call, device: Device) -> str | None:
    if _is_latent(call):
        unaligned = "the rows of the queries or keys do not all start on multiples of 16 bytes"
        return declined_by_all(call) or (unaligned if alignment_of(call) < 16 else None)
    if isinstance(call.algorithm, SplitK):
        return "this call is split-K (see enable_lean and lean_locks), and not MLA"
    return declined_by_all(call) or declined_by_streaming(call, ", and the values are not the keys' first 256 or 512")


def build(plan: Plan, call: Call) -> None:
    add_launches(plan, call, _latent(call, plan.device) if _is_latent(call) else streaming(plan, call))


def _heads_in_a_tile(call: Call, device: Device) -> int:
    """Smaller tiles read the keys more often, but start and end sooner. Only Lean's bits may depend on the batch."""
    batch, room = call.out.shape[0], device.multiprocessors
    cells = call.operands.kv_indices.shape[0] + _REQUEST_CELLS * batch
    for heads in (16, 32):
        tiles = count_tiles(call, Tiling(heads))
        may_be_brief = isinstance(call.algorithm, Lean) and batch * tiles <= room
        if call.group <= heads or (may_be_brief and cells * tiles <= _BRIEF_SHARE * room):
            return heads
    return 64


def _latent(call: Call, device: Device) -> Choice:
    given, lead = call.operands, call.out.shape[2]
    heads = _heads_in_a_tile(call, device)
    tiling = Tiling(heads, whole_tokens=_WHOLE_TOKENS if call.group > 32 else None)
    # The registers of the scorer and the loader. The accumulator, with these warps, has all that are left.
    if heads < 64:
        options, roles = Options(warps=4, registers=168), (112, 168)
    else:
        options, tiling = Options(warps=8, registers=128), tiling._replace(request_cells=_REQUEST_CELLS)
        roles = (88, 104) if given.kv_format else (96, 64)
    form = protocol.Form(lead, given.q.shape[2] - lead, heads, heads < 64, given.kv_format, given.logit_cap > 0, *roles)
    return Choice(attend_latent, options, tiling, {"FORM": form}, fills_registers=True)
