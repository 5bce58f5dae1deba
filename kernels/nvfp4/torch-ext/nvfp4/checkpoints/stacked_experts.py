"""Experts as ModelOpt stores Llama 4's: two tensors for all, transposed, with the gate's columns before up's."""

import torch
from torch import Tensor

from ..layouts import BLOCK
from ..operands import CODE_DTYPES, SCALE_DTYPES
from .dialects import read_factor
from .expert import Expert, Projection
from .expert_checks import check_sizes, check_stored, declared_shape, place_in_stack, refuse
from .stored import Found, Stored
from .values import check_block_scales, check_positive

STACKS = ("gate_up_proj", "down_proj")


class StackedExperts:
    gated = True

    def __init__(self, found: Found, prefix: str, shard: range | None, count: int | None) -> None:
        self._tensors = tensors = found.tensors
        needed = [f"{stack}{part}" for stack in STACKS for part in ("", "_weight_scale", "_weight_scale_2")]
        if missing := [prefix + key for key in needed if key not in tensors]:
            raise ValueError(f"tensors hold no NVFP4 experts {prefix[:-1]!r}: missing {missing}")
        known = {*needed, *(f"{stack}_input_scale" for stack in STACKS)}
        refuse(stored.key for key, stored in tensors.items() if key not in known)
        down = tensors[STACKS[1]]
        if len(down.shape) != 3:
            raise ValueError(f"{down.key} must have shape [E, I / 2, H], got {list(down.shape)}")
        held, self.inner, self.hidden, self.device = down.shape[0], 2 * down.shape[1], down.shape[2], down.device
        check_sizes(down, self.hidden, self.inner)
        self.count, self.shard, self._first = place_in_stack(down.key, held, shard, count)
        self._alphas: dict[str, Tensor] = {}
        for stack, parts, rows, depth in (
            (STACKS[1], 1, self.hidden, self.inner),
            (STACKS[0], 2, self.inner, self.hidden),
        ):
            declared_shape(found, prefix + stack)
            check_stored(tensors[stack], (held, depth // 2, parts * rows), CODE_DTYPES, down.key)
            check_stored(tensors[f"{stack}_weight_scale"], (held, depth // BLOCK, parts * rows), SCALE_DTYPES, down.key)
            self._alphas[stack] = _stacked_alphas(tensors[f"{stack}_weight_scale_2"], held, parts)

    def read(self, expert: int, checks_values: bool = False) -> Expert:
        index = expert - self._first
        projections: list[Projection] = []
        for stack in STACKS:
            stored, alphas = self._tensors[f"{stack}_weight_scale"], self._alphas[stack][index]
            codes, scales = _transposed(self._tensors[stack], index), _transposed(stored, index)
            if checks_values:
                check_block_scales(f"{stored.key}[{index}]", scales)
            projections += map(Projection, *(each.chunk(len(alphas)) for each in (codes, scales, alphas)))
        return Expert(*projections)


def _transposed(stack: Stored, index: int) -> Tensor:
    _, rows, width = stack.shape
    return stack.rows(index * rows, (index + 1) * rows, width).T


def _stacked_alphas(stored: Stored, experts: int, parts: int) -> Tensor:
    """[E, parts], from one for all experts, for each, or for each part of each."""
    if torch.Size(stored.shape).numel() == 1:
        return read_factor(stored, stored.device).expand(experts, parts)
    if stored.dtype != torch.float32 or stored.shape not in ((experts,), (experts, 1, 1), (experts, parts)):
        raise ValueError(
            f"{stored.key} must be float32 with one element, or of shape [{experts}] or [{experts}, {parts}], "
            f"got {stored.dtype} {list(stored.shape)}"
        )
    alphas = stored.whole().view(experts, -1)
    check_positive(stored.key, alphas)
    return alphas.expand(experts, parts)
