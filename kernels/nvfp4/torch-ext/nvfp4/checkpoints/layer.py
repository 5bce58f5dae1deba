"""Checking all that a checkpoint holds for a layer, short of reading its weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import check_integer, check_strided, checked_flag
from ..layouts import BLOCK, TILE_ROWS, SfLayout, round_up
from ..operands import CODE_DTYPES, HALVES, SCALE_DTYPES, check_depth, check_option
from .arrangement import LINEAR, PADDING, TILED, Scales, arrange
from .declarations import LAYOUT_NAMES, Declared, read_declarations
from .dialects import read_factors, recognize, refuse_strangers
from .sources import Checkpoint, find
from .stored import Found, Stored
from .values import check_bias, check_positive


class Layer(NamedTuple):
    name: str
    shape: tuple[int, int]  # N and K, without padding
    may_be_padded: bool
    codes: Stored
    high_nibble_first: bool
    scales: Scales
    alpha: Tensor
    bias: Tensor | None
    input_global_scale: Tensor | None


def read_layers(
    checkpoint: Checkpoint,
    names: Sequence[str],
    weight_only: bool,
    scale_layout: SfLayout | str | None,
    high_nibble_first: bool | None,
    out_features: int | Sequence[int] | None,
) -> list[Layer]:
    check_option("scale_layout", scale_layout, (None, *LAYOUT_NAMES, LINEAR, TILED))
    if isinstance(scale_layout, bool):
        raise TypeError(f"scale_layout must be a name or an SfLayout, got {scale_layout}")
    if isinstance(scale_layout, str):
        scale_layout = LAYOUT_NAMES[scale_layout]
    given = Declared(
        None if scale_layout is None else SfLayout(scale_layout),
        None if high_nibble_first is None else checked_flag("high_nibble_first", high_nibble_first),
        weight_only=checked_flag("weight_only", weight_only),
    )
    sizes = out_features if isinstance(out_features, Sequence) else [out_features] * len(names)
    if len(sizes) != len(names):
        raise ValueError(f"out_features must have one size for each of {list(names)}, got {out_features}")
    layers = []
    for name, size in zip(names, sizes, strict=True):
        if not isinstance(name, str):
            raise TypeError(f"names must be strings, got {name!r}")
        if size is not None:
            check_integer("out_features", size, 0)
        found = find(checkpoint, name and f"{name}.")
        layers.append(_read_layer(found, name, read_declarations(found, name, given), size))
    return layers


def _read_layer(found: Found, name: str, declared: Declared, out_features: int | None) -> Layer:
    tensors = found.tensors
    dialect = recognize(tensors, name, name and f"{name}.")
    refuse_strangers(tensors, dialect, name)
    codes, stored_scales, stored_bias = tensors[dialect.codes], tensors[dialect.scales], tensors.get("bias")
    for stored, dtypes in ((codes, CODE_DTYPES), (stored_scales, SCALE_DTYPES)):
        if stored.dtype not in dtypes:
            raise ValueError(f"{stored.key} must be {' or '.join(map(str, dtypes))}, got {stored.dtype}")
    if len(codes.shape) != 2:
        raise ValueError(f"{codes.key} must have shape [N, K / 2], got {list(codes.shape)}")
    check_depth(codes.key, 2 * codes.shape[1])
    if stored_scales.device != codes.device:
        raise ValueError(f"{stored_scales.key} must be on {codes.device}, got {stored_scales.device}")

    scales, high_nibble_first = arrange(codes, stored_scales, dialect, declared)
    rows, depth, may_be_padded = _unpadded(codes, scales, stored_bias, declared, out_features)
    bias = None
    if stored_bias is not None:
        bias = stored_bias.whole()
        check_strided(stored_bias.key, bias, (rows,), (*HALVES, torch.float32), codes.device)
        check_bias(stored_bias.key, bias)
    alpha, input_global_scale = read_factors(tensors, dialect, declared.weight_only, codes.device)
    check_positive(f"the product of the global scales of {name!r}", alpha)
    if input_global_scale is not None:
        check_positive(f"the inputs' global scale of {name!r}", input_global_scale)
    return Layer(name, (rows, depth), may_be_padded, codes, high_nibble_first, scales, alpha, bias, input_global_scale)


def _unpadded(
    codes: Stored, scales: Scales, bias: Stored | None, declared: Declared, out_features: int | None
) -> tuple[int, int, bool]:
    """N and K, and whether the last rows may yet be padding. Writers pad with zeros, and leave the bias alone."""
    rows, width = codes.shape
    fewest = rows  # that hold all weights
    if rows and width and rows % PADDING == 0:
        used = codes.rows(rows - PADDING, rows, width)[1:].any(1).nonzero()
        fewest = rows - PADDING + 1 + (int(used[-1]) + 1 if len(used) else 0)
    depth = 2 * width
    if declared.post_processed and rows and width:
        # ModelOpt gives a true block of zeros a scale, and padding none.
        last_tile = scales.rows(round_up(rows, TILE_ROWS) - TILE_ROWS, rows)[:, : depth // BLOCK] != 0
        fewest = max(fewest, rows - int((~last_tile.any(1)).flip(0).cumprod(0).sum()))
        if depth % (2 * BLOCK) == 0 and last_tile[:, -2].any() and not last_tile[:, -1].any():
            depth -= BLOCK

    if declared.shape is not None:
        if len(declared.shape) != 2 or declared.shape[0] not in range(fewest, rows + 1) or declared.shape[1] != depth:
            raise ValueError(
                f"{codes.key} holds [{rows}, {depth}] weights, but their shape is declared as {list(declared.shape)}"
            )
        fewest = rows = int(declared.shape[0])
    if out_features is not None:
        if not fewest <= out_features <= rows:
            raise ValueError(f"out_features must be from {fewest} to {rows} for {codes.key}, got {out_features}")
        return out_features, depth, False
    if bias is not None and len(bias.shape) == 1 and fewest <= bias.shape[0] <= rows:
        return bias.shape[0], depth, False
    if declared.post_processed:
        return fewest, depth, False
    return rows, depth, fewest < rows and scales.layout == TILED
