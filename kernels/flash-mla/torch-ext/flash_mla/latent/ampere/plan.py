"""The calls that the kernel takes, and its tiles."""

from typing import NamedTuple

from ..._runtime import Device, Options, Plan
from ...cache.formats import BARE_FORMATS, Format
from ...cache.fp8 import converts_fp8
from ..attention import DenseAttention
from ..persistent.launches import Attention, Kernel, launch_workers
from ..persistent.reach import out_of_reach
from .kernel import attend_steps
from .layouts import KEYS, WARPS

_MOST_STAGES = 4
# Bytes of shared memory: in all, and for each key of a stage.
_SMALL_BUFFERS, _INDEX_AND_HOLE = 512, 8


class Tiles(NamedTuple):
    heads: int
    stages: int


def choose_tiles(heads: int, key_format: Format, device: Device) -> Tiles:
    """As many stages as fit. The sums count bytes for one key."""
    heads = 16 if heads <= 16 else 32 if heads <= 32 else 64
    # Each of a step's scores passes through shared memory as two float32 halves, and as a 16-bit weight.
    room = (device.shared_memory - _SMALL_BUFFERS) // KEYS.value - 10 * heads
    staged = 2 * key_format.head_dim
    if key_format.is_fp8:
        room -= staged  # for the widened keys
        staged = 64 * key_format.code_bits + 32 * (key_format.scale_bytes > 0) + 8 * key_format.rope_bits
    return Tiles(heads, min(room // (staged + _INDEX_AND_HOLE), _MOST_STAGES))


def declines(call: Attention, device: Device) -> str | None:
    return out_of_reach(call)


def build(plan: Plan, call: Attention) -> None:
    if call.q.numel() == 0:
        return
    if isinstance(call, DenseAttention) and call.descales:
        call = call._replace(format=BARE_FORMATS[call.format.head_dim])
    tiles = choose_tiles(call.q.shape[2], call.format, plan.device)
    arguments = {"scale": call.scale, "TILES": tiles, "CONVERTS": converts_fp8(plan.device)}
    launch_workers(plan, call, Kernel(attend_steps, Options(warps=WARPS), arguments))
