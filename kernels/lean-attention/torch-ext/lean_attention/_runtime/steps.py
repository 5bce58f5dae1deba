"""The steps of a plan, and the marks that a launch's arguments may carry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .device import Device
from .operand import Operand


class Options(NamedTuple):
    warps: int = 4
    stages: int | None = None
    registers: int | None = None  # for each thread, on NVIDIA
    overlaps: bool = False  # start while the launch before still runs; the kernel must then call `gdc_wait`
    fuses: bool = True  # multiplications with additions; always stated, since Triton's default changes in 3.10
    cluster: int = 1  # the programs that run together for each point of the grid, on sm_90 and later

    def for_triton(self, device: Device) -> dict[str, Any]:
        options: dict[str, Any] = {"num_warps": self.warps, "enable_fp_fusion": self.fuses}
        if self.stages is not None:
            options["num_stages"] = self.stages
        if device.backend == "cuda":
            # Triton's cache in memory does not tell one `TRITON_OVERRIDE_ARCH` from another.
            options["arch"] = f"sm{device.capability}"
        # AMD's compiler refuses these two, whatever their values.
        if self.registers is not None and device.backend == "cuda":
            options["maxnreg"] = self.registers
        if self.overlaps:
            options["launch_pdl"] = True
        if self.cluster > 1:
            options["num_ctas"] = self.cluster
        return options


@dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor of an operand, for a Gluon kernel. It may lie inside a record."""

    operand: Operand
    block_shape: Sequence[int]
    layout: Any


@dataclass(frozen=True)
class Unspecialised:
    value: Any


def varying(value: Any) -> Any:
    """Mark an integer, or all those in a record, so that no binary assumes it to be 1 or a multiple of 16."""
    if isinstance(value, tuple):
        return rebuilt(value, map(varying, value))
    return value if isinstance(value, (Operand, Descriptor, Unspecialised)) else Unspecialised(value)


def unaligned(operand: Operand | None) -> Any:
    """Mark a pointer, so that no binary assumes it to be aligned."""
    return Unspecialised(operand)


def rebuilt(record: tuple, fields: Any) -> tuple:
    """A tuple of the same type."""
    return type(record)._make(fields) if hasattr(record, "_make") else tuple(fields)  # type: ignore[attr-defined]


@dataclass(eq=False)
class Launch:
    kernel: Any
    grid: tuple[Any, ...]
    options: dict[str, Any]
    arguments: dict[str, Any]  # in the kernel's order
    specimens: dict[str, Any]  # what Triton compiles it from; empty in the interpreter
    path: str | None  # None where the operation has only one

    @property
    def name(self) -> str:
        return self.kernel.__name__


class TorchCall(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
