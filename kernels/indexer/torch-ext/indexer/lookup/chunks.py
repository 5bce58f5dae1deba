"""Cutting a call's queries into chunks whose logits fit the scratch."""

from typing import Any

import torch

from .._runtime import Operand, Plan, cdiv

MOST_LOGIT_BYTES = 768 << 20
# The logits' tiles, along both dimensions, divide these.
_ROW_ALIGNMENT, _QUERIES_IN_A_TILE = 256, 64


def _padded(columns: Any) -> Any:
    return cdiv(columns, _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def most_rows(columns: Any) -> Any:
    return max(MOST_LOGIT_BYTES // (4 * max(_padded(columns), 1)), 1)


def new_logits(plan: Plan, rows: Any, columns: Any) -> Operand:
    padded = _padded(columns)
    return plan.empty((rows, padded), torch.float32).as_strided((rows, columns), (padded, 1))


def cut(count: Any, most: Any, unit: int = _QUERIES_IN_A_TILE) -> list[slice]:
    """As few parts as can be, nearly equal, with the longest first. All but the last are whole units, if one fits."""
    if count <= most:
        return [slice(0, count)]
    unit = unit if most >= unit else 1
    parts = int(cdiv(count, most // unit * unit))
    size = cdiv(count, parts * unit) * unit
    return [slice(part * size, (part + 1) * size if part < parts - 1 else count) for part in range(parts)]
