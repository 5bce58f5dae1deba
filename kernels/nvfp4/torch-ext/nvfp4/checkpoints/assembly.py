"""Converting checked layers to `linear_fp4`'s operands, a band of rows at a time so that little memory is needed."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..layouts import BLOCK, TILE_ROWS, scale_shape
from .arrangement import TILED, in_linear_order
from .layer import Layer
from .values import check_block_scales

_BAND_BYTES = 2**18
_ALIGNMENT = 16  # of the codes, for the fastest path


class Weights(NamedTuple):
    codes: Tensor
    scales: Tensor
    alpha: Tensor
    bias: Tensor | None
    input_global_scale: Tensor | None
    borrows_codes: bool = False


def assemble(layers: Sequence[Layer]) -> Weights:
    """One layer whose outputs are those of all. Each keeps its own global scale, through its alphas."""
    _check_fusable(layers)
    first = layers[0]
    rows, depth, device = sum(layer.shape[0] for layer in layers), first.shape[1], first.codes.device
    codes = _borrowed_codes(first) if len(layers) == 1 else None
    borrows_codes = codes is not None
    if codes is None:
        codes = torch.empty(rows, depth // 2, dtype=torch.uint8, device=device)
    scales = torch.zeros(scale_shape(rows, depth // BLOCK, TILED), dtype=torch.uint8, device=device)
    start = 0
    for layer in layers:
        stop = start + layer.shape[0]
        _copy_scales(layer, scales[start:stop, : depth // BLOCK])
        if not borrows_codes:
            _copy_codes(layer, codes[start:stop])
        start = stop
    for start, stop in _bands(*scales.shape):
        tiles = in_linear_order(scales[start:stop])
        tiles.copy_(scales[start:stop].clone().view(tiles.shape))

    alpha = torch.cat([layer.alpha.expand(layer.shape[0]) for layer in layers])
    bias = next((layer.bias for layer in layers if layer.bias is not None), None)
    if bias is not None:
        bias = torch.cat([bias.new_zeros(layer.shape[0]) if layer.bias is None else layer.bias for layer in layers])
    return Weights(codes, scales, alpha, bias, first.input_global_scale, borrows_codes)


def _check_fusable(layers: Sequence[Layer]) -> None:
    depths = {layer.name: layer.shape[1] for layer in layers}
    if len(set(depths.values())) > 1:
        raise ValueError(f"fused layers must have the same number of inputs, got {depths}")
    devices = {layer.name: str(layer.codes.device) for layer in layers}
    if len(set(devices.values())) > 1:
        raise ValueError(f"fused layers must be on one device, got {devices}")
    input_scales = {layer.name: _number(layer.input_global_scale) for layer in layers}
    if len(set(input_scales.values())) > 1:
        raise ValueError(f"fused layers must share an input scale unless weight_only is set, got {input_scales}")
    for layer in layers[:-1]:
        if layer.may_be_padded:
            raise ValueError(
                f"{layer.codes.key} ends in rows of zeros. If they are padding, they would shift the next layer's "
                "outputs: pass out_features"
            )


def _number(scale: Tensor | None) -> float | None:
    return None if scale is None else scale.item()


def _borrowed_codes(layer: Layer) -> Tensor | None:
    """The checkpoint's own tensor, if it serves as it is. A copy would double the memory."""
    rows, depth = layer.shape
    if not layer.codes.in_memory or layer.high_nibble_first or layer.codes.shape[1] != depth // 2:
        return None
    codes = layer.codes.rows(0, rows, depth // 2)
    return codes if codes.is_cpu or codes.data_ptr() % _ALIGNMENT == 0 else None


def _bands(rows: int, width: int) -> Iterator[tuple[int, int]]:
    step = TILE_ROWS * max(1, _BAND_BYTES // max(1, TILE_ROWS * width))
    return ((start, min(rows, start + step)) for start in range(0, rows, step))


def _copy_scales(layer: Layer, linear: Tensor) -> None:
    for start, stop in _bands(*linear.shape):
        linear[start:stop] = layer.scales.rows(start, stop)[:, : linear.shape[1]]
    check_block_scales(layer.scales.stored.key, linear)


def _copy_codes(layer: Layer, codes: Tensor) -> None:
    for start, stop in _bands(*codes.shape):
        band = layer.codes.rows(start, stop, layer.codes.shape[1])[:, : codes.shape[1]]
        codes[start:stop] = band << 4 | band >> 4 if layer.high_nibble_first else band
