"""How many rows a program takes, in the kernels that treat rows independently."""

from ._runtime import Device


def rows_per_program(on_gpu: int, device: Device) -> int:
    """The interpreter pays by the program, not by the element."""
    return 64 if device.backend == "interpreter" else on_gpu
