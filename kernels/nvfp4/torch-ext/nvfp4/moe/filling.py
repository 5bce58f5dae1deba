"""What fills an `NVFP4Experts`, other than a checkpoint: a caller's packed tensors, or weights to quantise."""

import sys
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.hub import tqdm  # a Hub kernel may not import the library, which `kernels` installs

from .. import checkpoints
from .._runtime import check_strided
from ..checkpoints import Expert, Projection
from ..layouts import BLOCK, SfLayout
from ..modules import at_most_float32
from ..operands import CODE_DTYPES, FLOATS, SCALE_DTYPES, as_bytes, checked_global_scale, factor_tensor
from ..quantization.api import nvfp4_quantize
from ..quantization.global_scale import global_scale_of

Given = tuple[Tensor, Tensor, Tensor | float]
Matrices = Tensor | Sequence[Tensor]

_QUIET_SECONDS = 1


def with_progress(experts: range, description: str) -> Iterable[int]:
    """A model has dozens of layers, so the bar shows only on a terminal and for a slow one, and leaves no line."""
    if sys.stderr is None or not sys.stderr.isatty():
        return experts
    return tqdm(experts, desc=description, unit="expert", delay=_QUIET_SECONDS, leave=False)


def checked_expert(gate: Given | None, up: Given, down: Given, hidden: int, inner: int, gated: bool) -> Expert:
    if gate is not None and not gated:
        raise ValueError(f"gate must be None for experts made with gated=False, got a {type(gate).__name__}")
    return Expert(
        _checked_projection("gate", gate, inner, hidden) if gated else None,
        _checked_projection("up", up, inner, hidden),
        _checked_projection("down", down, hidden, inner),
    )


def _checked_projection(name: str, given: Given | None, rows: int, depth: int) -> Projection:
    if not isinstance(given, Sequence) or len(given) != len(Projection._fields):
        got = f"{len(given)} items" if isinstance(given, Sequence) else type(given).__name__
        raise TypeError(f"{name} must be (codes, scales, alpha), got {got}")
    codes, scales, alpha = given
    check_strided(f"{name}'s codes", codes, (rows, depth // 2), CODE_DTYPES)
    check_strided(f"{name}'s scales", scales, (rows, depth // BLOCK), SCALE_DTYPES)
    if any(isinstance(each, Tensor) and each.is_meta for each in given):
        raise ValueError(f"{name} is on the meta device, so it has no values")
    alpha = factor_tensor(checked_global_scale(f"{name}'s alpha", alpha, codes.device), codes.device)
    checkpoints.check_block_scales(f"{name}'s scales", as_bytes(scales))
    checkpoints.check_positive(f"{name}'s alpha", alpha)
    # Copies: `get_expert` gives views, and writing one projection must not change the next.
    return Projection(as_bytes(codes).clone(), as_bytes(scales), alpha.clone())


class PlainWeights:
    """Checked weights of many experts, to be quantised one at a time."""

    def __init__(
        self,
        gate: Matrices | None,
        up: Matrices,
        down: Matrices,
        shard: range | None,
        count: int | None,
        device: torch.device | str | None,
    ) -> None:
        self._weights = {"up": up, "down": down} if gate is None else {"gate": gate, "up": up, "down": down}
        for name, weights in self._weights.items():
            if not isinstance(weights, (Tensor, Sequence, torch.nn.ParameterList)):
                raise TypeError(f"{name} must be a tensor or a sequence of them, got {type(weights).__name__}")
            if isinstance(weights, Tensor):
                check_strided(name, weights, ("E", "N", "K"), FLOATS)
            if len(weights) == 0:
                raise ValueError(f"{name} must hold an expert, got none")
        self.count, self.shard, self._first = checkpoints.place_in_stack("up", len(up), shard, count)
        check_strided("up[0]", up[0], ("I", "H"), FLOATS)
        self.inner, self.hidden = up[0].shape
        if self.inner % BLOCK or self.hidden % BLOCK:
            raise ValueError(f"up[0] must have sizes that are multiples of {BLOCK}, got {list(up[0].shape)}")
        self.device = up[0].device if device is None else torch.device(device)
        for name, weights in self._weights.items():
            if len(weights) != len(up):
                raise ValueError(f"{name} must hold {len(up)} experts, as up does, got {len(weights)}")
            shape = (self.hidden, self.inner) if name == "down" else (self.inner, self.hidden)
            for index, weight in enumerate(weights):
                check_strided(f"{name}[{index}]", weight, shape, FLOATS, self.device if device is None else None)

    def quantize(self, expert: int) -> Expert:
        *gate, up, down = (self._quantize(name, expert - self._first) for name in self._weights)
        return Expert(gate[0] if gate else None, up, down)

    def _quantize(self, name: str, index: int) -> Projection:
        weight = self._weights[name][index].detach()
        if weight.is_meta:
            raise ValueError(f"{name}[{index}] is on the meta device, so it has no values")
        weight = at_most_float32(weight).to(self.device).contiguous()
        global_scale = global_scale_of(f"{name}[{index}]", weight)
        codes, scales = nvfp4_quantize(weight, global_scale, SfLayout.layout_linear)
        return Projection(codes, scales, 1 / global_scale)
