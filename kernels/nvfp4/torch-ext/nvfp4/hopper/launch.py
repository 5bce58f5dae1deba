"""Which products the Hopper kernel takes, its tiles, and its launch."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .._runtime import Device
from ..layouts import Matrix
from ..shared.results import Results, in_splits
from ..shared.schedule import column_groups
from .activations import arrange
from .kernel import COLUMNS, multiply_tiles
from .widen import SPAN, STEP

_SWIZZLED = gl.NVMMASharedLayout(128, 16, 2)
_PLAIN = gl.NVMMASharedLayout(0, 32, 3)


class Tiling(NamedTuple):
    rows: int
    x_depth: int  # of a stage
    x_stages: int
    weight_stages: int
    programs: int  # on a multiprocessor


# Few rows wait for memory, where more loads in flight only compete. Many wait for the tensor cores.
TILINGS = (
    Tiling(16, 256, 2, 2, 2),
    Tiling(64, 64, 4, 3, 2),
    Tiling(128, 128, 4, 3, 1),
    Tiling(256, 64, 4, 2, 1),
)


def can_multiply(weights: Matrix) -> bool:
    """TMA needs alignment, and whole tiles of scales have no padding to mask."""
    codes, scales, _ = weights
    assert scales is not None
    aligned = codes.data_ptr() % 16 == scales.data_ptr() % 16 == codes.stride(0) % 16 == 0
    return aligned and weights.depth % STEP.value == 0 and 0 < weights.depth <= 2 * codes.stride(0)


def _launch(x: Tensor, weights: Matrix, results: Results, tiling: Tiling, splits: int, programs: int) -> None:
    codes, scales, _ = weights
    assert scales is not None
    rows, columns = x.shape[0], weights.rows
    column_tiles, scale_tiles = -(-columns // COLUMNS.value), weights.depth // STEP.value
    jobs = -(-rows // tiling.rows) * column_tiles * splits
    words = scales[: column_tiles * scale_tiles * 512].view(torch.int32).view(column_tiles, scale_tiles, 128)
    # Three warpgroups share a program's registers, and the one that loads keeps 32.
    registers = 512 // tiling.programs // 3 // 8 * 8
    multiply_tiles[(min(jobs, programs),)](
        TensorDescriptor.from_tensor(x, [tiling.rows, tiling.x_depth], _SWIZZLED),
        TensorDescriptor.from_tensor(codes.view(torch.int16), [COLUMNS.value, SPAN.value // 4], _SWIZZLED),
        TensorDescriptor.from_tensor(words, [1, 4, 128], _PLAIN),
        *results.arguments(), rows, columns, x.shape[1] // SPAN.value, splits,
        tiling.x_stages, tiling.weight_stages, (3 * registers - 32) // 2 // 8 * 8,
        num_warps=4, maxnreg=registers, launch_pdl=True, enable_fp_fusion=True,
    )  # fmt: skip


def multiply(x: Matrix, weights: Matrix, results: Results, device: Device) -> None:
    tiling = next((tiling for tiling in TILINGS if x.rows <= tiling.rows), TILINGS[-1])
    programs = device.multiprocessors * tiling.programs
    groups = column_groups(-(-x.rows // tiling.rows), weights.rows, weights.depth, programs)
    arranged = arrange(x)
    for columns, splits in groups:
        part = (weights, results) if len(groups) == 1 else (weights.part(columns), results.part(slice(None), columns))
        with in_splits(part[1], splits, overlaps=True) as written:
            _launch(arranged, part[0], written, tiling, splits, programs)
