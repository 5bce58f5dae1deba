"""Launch choices, as pure functions of head sizes, dtypes and the device: never of the batch."""

from typing import NamedTuple

from ..._runtime import Device, Options, next_power_of_2
from ..arguments import alignment_of, channels_for
from ..call import Call
from ..schedule import TILE_HEADS
from .attention import Form


class Tiles(NamedTuple):
    form: Form
    options: Options


def _fit(call: Call, device: Device, step_bytes: int, warps: int, stages: int) -> Tiles:
    """Steps of 16 to 128 tokens whose keys and values take at most `step_bytes`, if 16 do."""
    dim, value_dim = call.operands.q.shape[2], call.out.shape[2]
    lead, rest = channels_for(dim), 0
    if lead > 16 and dim - lead // 2 <= lead // 4:
        lead, rest = lead // 2, channels_for(dim - lead // 2)
    value_channels = channels_for(value_dim)
    lead_is_value = call.values_from_keys and lead == value_channels

    token_bytes = (lead + rest + (0 if lead_is_value else value_channels)) * call.operands.q.element_size()
    tokens = min(max(next_power_of_2(step_bytes // token_bytes + 1) // 2, 16), 128)
    form = Form(
        dim=dim,
        value_dim=value_dim,
        lead_channels=lead,
        rest_channels=rest,
        value_channels=value_channels,
        tokens=tokens,
        kv_format=call.operands.kv_format,
        converts_fp8=device.capability >= 89,
        packs_fp8=80 <= device.capability < 89,
        lead_is_value=lead_is_value,
        has_cap=call.operands.logit_cap > 0,
        alignment=alignment_of(call),
    )
    # Slots are loaded before keys, so it takes five stages to have two steps in shared memory.
    has_room = device.backend == "cuda" and 3 * tokens * token_bytes <= device.shared_memory
    return Tiles(form, Options(warps, stages if has_room else 1))


def lean_tiles(call: Call, device: Device) -> Tiles:
    """A persistent program has a multiprocessor to itself, so it takes large steps."""
    warps = 8 if device.backend == "cuda" else 4
    # A dense cache has no slots to load first, so three stages hold the same two steps.
    form, options = _fit(call, device, device.shared_memory // 3, warps, stages=5 if call.dense is None else 3)
    if form.tokens == 16 and _has_room_for_32(call, form, device):  # in 99 KiB, MLA then takes a third less time
        form = form._replace(tokens=32)
    return Tiles(form, options)


def _has_room_for_32(call: Call, form: Form, device: Device) -> bool:
    """For two such steps, the queries and the weights. A mask or a `score_mod` would load more beside them."""
    has_more = call.operands.score_mod_key or (call.dense is not None and call.dense.mask is not None)
    if device.backend != "cuda" or call.operands.q.element_size() > 2 or has_more:
        return False
    keys, values = form.lead_channels + form.rest_channels, 0 if form.lead_is_value else form.value_channels
    return 2 * (2 * 32 * (keys + values) + TILE_HEADS.value * keys) + 4096 <= device.shared_memory


def split_tiles(call: Call, device: Device) -> Tiles:
    """The number of splits changes how programs are pipelined, but not their arithmetic."""
    is_narrow = call.operands.q.element_size() == 2 and max(call.operands.q.shape[2], call.out.shape[2]) <= 128
    if device.backend != "cuda" or call.operands.kv_format or not is_narrow:
        return _fit(call, device, device.shared_memory // 6, warps=4, stages=5)
    # Every warp repeats a chunk's set-up, and many small programs hide each other's first loads.
    # Many splits mean short chunks, which gain more from that than from a deeper pipeline.
    stages, registers = (3, 128) if call.attn_logits.shape[2] <= 16 else (2, 96)
    form, options = _fit(call, device, 16 << 10, warps=2, stages=stages)
    return Tiles(form, options._replace(registers=registers))
