"""Launch choices, as pure functions of shapes and the device."""

from typing import NamedTuple

from .._runtime import Device


class VarlenTiles(NamedTuple):
    own: int  # the queries or keys that a program keeps
    step: int  # how many of the others it takes at a time
    warps: int
    stages: int


def choose_varlen_tiles(channels: int, backward: bool, device: Device) -> VarlenTiles:
    """`channels` counts a key's and a value's, with their padding."""
    stages = 1 if device.backend == "hip" else 2
    if device.shared_memory < 160 * 1024 or channels > 320:
        return VarlenTiles(32 if backward and channels > 320 else 64, 32, 4, 1 if channels > 320 else stages)
    return VarlenTiles(64, 32, 4, stages) if backward else VarlenTiles(128, 64, 8, stages)


def rows_per_program(on_gpu: int, device: Device) -> int:
    """For kernels that treat rows independently. The interpreter pays by the program, not by the element."""
    return 64 if device.backend == "interpreter" else on_gpu
