"""Turn a checked call into launches, on the best path for it."""

import torch
from torch import Tensor

from . import _runtime
from ._runtime import Device
from .call import Call, LeanScratch
from .portable.kernels import attend_lean, attend_split, merge_splits
from .portable.tiles import channels_for, lean_tiles, nvidia_arch, split_tiles
from .shared.arguments import Strided, inputs_of, outputs_of, partials_of, strided
from .shared.merge import merge_lean
from .shared.schedule import TILE_HEADS, divide_programs


def _count_tiles(call: Call) -> int:
    kv_heads = call.k.shape[1]
    return kv_heads * -(-call.q.shape[1] // (kv_heads * TILE_HEADS.value))


def _aux_arguments(call: Call) -> tuple[Strided, int]:
    return (strided(call.q), 0) if call.aux is None else (strided(call.aux), call.aux.shape[2])


def _overlaps(device: Device) -> bool:
    """Whether the merge can be launched while the attention still runs."""
    return nvidia_arch(device) >= 90


def _merge_options(device: Device, warps: int) -> dict[str, object]:
    overlaps = _overlaps(device)
    options: dict[str, object] = {"OVERLAPS": overlaps, "num_warps": warps, "enable_fp_fusion": True}
    return options | {"launch_pdl": True} if overlaps else options


def _takes_hopper(call: Call, device: Device) -> bool:
    if not _runtime.hopper_allowed(device):
        return False
    from . import hopper

    return hopper.can_attend(call)


def split_k(call: Call, attn_logits: Tensor, attn_lse: Tensor, num_kv_splits: Tensor) -> None:
    device = _runtime.describe_device(call.q.device)
    _runtime.hopper_allowed(device)  # refuses an unknown DROPIN_BACKEND
    batch, heads, value_dim = call.out.shape
    if batch * heads == 0:
        return
    outputs, tiles = outputs_of(call, attn_logits, attn_lse, False), _count_tiles(call)
    form, options = split_tiles(call, device, outputs.splits)
    channels = channels_for(value_dim)
    with torch.cuda.device_of(call.q):
        attend_split[(batch * tiles, outputs.splits)](
            inputs_of(call), outputs, *_aux_arguments(call), num_kv_splits, tiles,
            call.score_mod, form, _overlaps(device), **options,
        )  # fmt: skip
        merge_splits[(batch * heads,)](
            outputs, call.kv_indptr, num_kv_splits, heads, value_dim, channels, max(min(2048 // channels, 16), 4),
            **_merge_options(device, warps=1),
        )  # fmt: skip


def lean_programs(call: Call) -> int:
    return _runtime.describe_device(call.q.device).multiprocessors


def lean(
    call: Call, attn_logits: Tensor, attn_lse: Tensor, scratch: LeanScratch, lse_counts_sink: bool = False
) -> None:
    device = _runtime.describe_device(call.q.device)
    takes_hopper = _takes_hopper(call, device)
    batch, heads, value_dim = call.out.shape
    if batch * heads == 0:
        return
    inputs, outputs = inputs_of(call), outputs_of(call, attn_logits, attn_lse, lse_counts_sink)
    partials, tiles = partials_of(*scratch), _count_tiles(call)
    programs, per_tile = divide_programs(scratch.logs.shape[0], tiles)
    arguments = (inputs, outputs, partials, batch, tiles, per_tile)
    channels = channels_for(value_dim)
    with torch.cuda.device_of(call.q):
        if takes_hopper:
            from . import hopper

            hopper.lean(call, programs, arguments)
        else:
            form, options = lean_tiles(call, device)
            attend_lean[(programs,)](
                *arguments, *_aux_arguments(call), call.score_mod, form, _overlaps(device), **options
            )
        merge_lean[(programs, min(inputs.group, TILE_HEADS.value))](
            outputs,
            partials,
            inputs.group,
            value_dim,
            channels,
            min(8192 // channels, 64),
            **_merge_options(device, warps=4),
        )
