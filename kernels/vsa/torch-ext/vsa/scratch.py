"""Scratch that successive stages of one plan share, since all that a plan allocates lasts for its whole run."""

import itertools
import math
from collections.abc import Sequence

import torch

from ._runtime import Operand, Plan, cdiv

Layout = tuple[tuple[int, ...], torch.dtype]

_ALIGNMENT = 256


def bytes_of(layout: Layout) -> int:
    shape, dtype = layout
    return cdiv(math.prod(shape) * dtype.itemsize, _ALIGNMENT) * _ALIGNMENT


def overlaid(plan: Plan, dtype: torch.dtype, *stages: Sequence[Layout]) -> list[list[Operand]]:
    """Each stage's operands, end to end from the start of one allocation. torch views those of `dtype` most cheaply."""
    starts = [list(itertools.accumulate(map(bytes_of, stage), initial=0)) for stage in stages]
    memory = plan.empty((max(each[-1] for each in starts) // dtype.itemsize,), dtype).view(torch.uint8)
    return [
        [_carved(memory[start:], *layout) for start, layout in zip(each, stage, strict=False)]
        for each, stage in zip(starts, stages, strict=True)
    ]


def _carved(memory: Operand, shape: tuple[int, ...], dtype: torch.dtype) -> Operand:
    return memory[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
