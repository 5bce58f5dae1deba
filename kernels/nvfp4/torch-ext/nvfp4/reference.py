"""The same computations in plain torch. They share no code with the kernels, and check no arguments."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, silu

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_TILED, _SMALL_TILES, _LINEAR = 0, 1, 2


def _layout(swizzled: bool, small_tiles: bool) -> int:
    return (_SMALL_TILES if small_tiles else _TILED) if swizzled else _LINEAR


def _arranged(linear: Tensor, layout: int) -> Tensor:
    if layout == _LINEAR:
        return linear
    padded = pad(linear, (0, -linear.shape[1] % 4, 0, -linear.shape[0] % (128 if layout == _TILED else 8)))
    rows, width = padded.shape
    if layout == _TILED:
        return padded.reshape(rows // 128, 4, 32, width // 4, 4).transpose(1, 3).reshape(rows, width)
    return padded.reshape(rows // 8, 8, width // 4, 4).transpose(1, 2).reshape(rows, width)


def _from_e4m3(bits: Tensor) -> Tensor:
    """Without torch's own type, which `torch.compile` cannot convert before sm_89."""
    exponent, mantissa = bits >> 3 & 15, bits & 7
    magnitude = ((mantissa + 8 * (exponent > 0)) << exponent.clamp(min=1)).float() / 1024
    return magnitude.where(bits < 128, -magnitude).where(bits & 127 != 127, torch.nan)


def _values(codes: Tensor, scales: Tensor, layout: int) -> Tensor:
    """Each code times its scale, in float32."""
    codes, scales = codes.view(torch.uint8), scales.view(torch.uint8)
    rows, blocks = codes.shape[0], codes.shape[1] // 8
    row, block = torch.arange(rows, device=codes.device)[:, None], torch.arange(blocks, device=codes.device)
    tiles = (blocks + 3) // 4
    offsets = {
        _TILED: (row // 128 * tiles + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4,
        _SMALL_TILES: (row // 8 * tiles + block // 4) * 32 + row % 8 * 4 + block % 4,
        _LINEAR: row * blocks + block,
    }[layout]
    stored = scales if layout == _LINEAR or scales.is_contiguous() else scales.T
    linear = _from_e4m3(stored.flatten()[offsets].int())
    magnitudes = torch.tensor(_MAGNITUDES, dtype=torch.float32, device=codes.device)
    signed = torch.cat([magnitudes, -magnitudes])[torch.stack([codes & 15, codes >> 4], -1).int()]
    return (signed.view(rows, blocks, 16) * linear[:, :, None]).flatten(1)


def _column(factors: Tensor | float | None, like: Tensor) -> Tensor:
    return torch.as_tensor(1.0 if factors is None else factors, dtype=torch.float32, device=like.device).reshape(-1, 1)


def _rounded(blocks: Tensor, global_scale: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, the bytes of scales that map each block's largest magnitude to `top`, and each element's error."""
    absmax = blocks.abs().amax(2)
    wanted = (absmax * (global_scale * (1 / top))).where(absmax != 0, 0)
    scales = wanted.clamp(max=448).to(torch.float8_e4m3fn)
    unit = scales.float() * global_scale.reciprocal()
    multiplier = unit.reciprocal()
    multiplier = multiplier.where(multiplier.isfinite(), torch.finfo(torch.float32).max).where(absmax != 0, 0)
    scaled = (blocks * multiplier[:, :, None]).abs()
    codes = torch.zeros_like(blocks, dtype=torch.uint8)
    for code in range(1, 8):
        midpoint = (_MAGNITUDES[code - 1] + _MAGNITUDES[code]) / 2
        codes += scaled > midpoint if code % 2 else scaled >= midpoint
    errors = blocks.new_tensor(_MAGNITUDES)[codes.int()] * unit[:, :, None] - blocks.abs()
    codes = (codes + blocks.signbit().to(torch.uint8) * 8).where(~wanted.isnan()[:, :, None], 0)
    return codes, scales.view(torch.uint8).where(~wanted.isnan(), 0x7F), errors


def _quantize(x: Tensor, global_scale: Tensor, layout: int, recipe: Any = None) -> tuple[Tensor, Tensor]:
    if x.dim() > 1 and x.stride(-2) == 1 and x.stride(-1) != 1:
        codes, scales = _quantize(x.mT, global_scale, layout, recipe)
        return codes.mT, scales.mT
    blocks = x.float().reshape(x.shape[:-1].numel(), x.shape[-1] // 16, 16)
    if x.dtype == torch.float8_e4m3fn:
        blocks = blocks * (torch.full_like(global_scale, 6) / global_scale)[:, :, None]
    codes, scales, errors = _rounded(blocks, global_scale, 6)
    if hasattr(recipe, "err_mode"):
        codes_of_4, scales_of_4, errors_of_4 = _rounded(blocks, global_scale, 4)
        both = torch.stack([errors_of_4, errors])
        totals: Any = sum((both * both if recipe.err_mode in ("MSE", "mse", 1) else both.abs()).unbind(3))  # in order
        is_4 = totals[0] < totals[1]
        codes, scales = codes_of_4.where(is_4[:, :, None], codes), scales_of_4.where(is_4, scales)
    codes = codes.reshape(x.shape)
    return codes[..., ::2] | codes[..., 1::2] << 4, _arranged(scales, layout)


def nvfp4_quantize(
    a: Tensor,
    a_global_sf: Tensor | float,
    sfLayout: int = _TILED,
    do_shuffle: bool = False,
    sf_vec_size: int = 16,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
    per_token_activation: bool = False,
    expanded_idx_to_permuted_idx: Tensor | None = None,
    out_scale: Tensor | float | None = None,
    nvfp4_4over6: Any = "omitted",
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, ...]:
    if not per_token_activation:
        return _quantize(a, _column(a_global_sf, a), sfLayout, nvfp4_4over6)
    along = -2 if a.dim() > 1 and a.stride(-2) == 1 and a.stride(-1) != 1 else -1
    global_scales = _column(a_global_sf, a).reciprocal() / a.float().abs().amax(along).reshape(-1, 1)
    a = a.half() if a.dtype == torch.float8_e4m3fn else a  # exactly, and so that it is not rescaled
    row_scales = global_scales.reciprocal() * _column(out_scale, a)
    return *_quantize(a, global_scales, sfLayout, nvfp4_4over6), row_scales.flatten()


def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | float | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
    nvfp4_4over6: Any = "omitted",
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    given, layout = _column(global_scale, input), _layout(is_sf_swizzled_layout, is_sf_8x4_layout)
    return _quantize(input, given.reciprocal() if is_global_scale_inversed else given, layout, nvfp4_4over6)


def block_scale_interleave(unswizzled_sf: Tensor, *, out: Tensor | None = None) -> Tensor:
    matrices = unswizzled_sf.view(torch.uint8)
    tiled = torch.cat([_arranged(m, _TILED).flatten() for m in (matrices if matrices.dim() == 3 else [matrices])])
    return tiled if out is None else out.copy_(tiled)


nvfp4_block_scale_interleave = block_scale_interleave


def e2m1_and_ufp8sf_scale_to_float(
    e2m1_tensor: Tensor,
    ufp8_scale_tensor: Tensor,
    global_scale_tensor: Tensor | float | None = None,
    sf_vec_size: int = 16,
    ufp8_type: int = 1,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
) -> Tensor:
    values = _values(e2m1_tensor, ufp8_scale_tensor, _layout(is_sf_swizzled_layout, is_sf_8x4_layout))
    return values * _column(global_scale_tensor, values)


def _product(
    x: Tensor, weights: Tensor, alpha: Tensor | float | None, bias: Tensor | None, precision: torch.dtype
) -> Tensor:
    """Summed in float32 at least, and rounded to `precision` at the end."""
    summed = torch.promote_types(precision, torch.float32)
    out = x.to(summed) @ weights.to(summed).T * _column(alpha, x).to(summed).flatten()
    return (out if bias is None else out + bias.to(summed)).to(precision)


def mm_fp4(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    alpha: Tensor | float | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
    block_size: int = 16,
    use_8x4_sf_layout: bool = False,
    backend: str = "auto",
    use_nvfp4: bool = True,
    enable_pdl: bool = True,
    *,
    skip_check: bool = False,
    batch_invariant: bool = False,
    precision: torch.dtype | None = None,
) -> Tensor:
    x, weights = _values(a, a_descale, _layout(True, use_8x4_sf_layout)), _values(b.T, b_descale, _TILED)
    product = _product(x, weights, alpha, None, precision or out_dtype)
    return product if out is None else out.copy_(product)


def _mm_fp4(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *others: Any, parts: int = 1, **options: Any
) -> Tensor:
    """FastVideo's names for the scales. Splitting the rows does not change the product."""
    return mm_fp4(a, b, a_scale, b_scale, *others, **options)


_mm_fp4_row_split = _mm_fp4_chunked = _mm_fp4


def linear_fp4(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    alpha: Tensor | float | None = None,
    bias: Tensor | None = None,
    input_global_scale: Tensor | float | None = None,
    *,
    precision: torch.dtype | None = None,
) -> Tensor:
    precision = precision or x.dtype
    if input_global_scale is not None:
        global_scale = _column(input_global_scale, x)
        rows = x.detach().reshape(x.shape[:-1].numel(), x.shape[-1]).contiguous()
        rounded = _values(*_quantize(rows, global_scale, _LINEAR), _LINEAR).view(x.shape)
        x = rounded + (x - x.detach()) * global_scale.flatten()
    return _product(x, _values(codes, scales, _TILED), alpha, bias, precision)


def _activation(x: Tensor, name: str) -> Tensor:
    return x.relu().square() if name == "relu2" else silu(x) if name == "silu" else gelu(x, approximate="tanh")


def experts_fp4(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    up_codes: Tensor,
    up_scales: Tensor,
    up_alpha: Tensor,
    down_codes: Tensor,
    down_scales: Tensor,
    down_alpha: Tensor,
    activation: str = "silu",
    limit: float | None = None,
    first_expert: int = 0,
    total_experts: int | None = None,
    *,
    precision: torch.dtype | None = None,
) -> Tensor:
    """The inner activation, each route's result and the sum are rounded to `precision`."""
    precision = precision or x.dtype
    summed, alphas = torch.promote_types(precision, torch.float32), up_alpha.shape[1]
    out, bound = x.new_zeros(x.shape, dtype=summed), torch.inf if limit is None else limit
    for expert in range(len(up_codes)):
        token, choice = (topk_ids == first_expert + expert).nonzero().unbind(1)
        if len(token):
            first = _values(up_codes[expert], up_scales[expert], _TILED)
            second = _values(down_codes[expert], down_scales[expert], _TILED)
            both = _product(x[token], first, up_alpha[expert].repeat(len(first) // alphas), None, summed)
            gate, up = both[:, ::2].clamp(max=bound), both[:, alphas - 1 :: alphas].clamp(-bound, bound)
            inner = _activation(up, activation) if alphas == 1 else _activation(gate, activation) * up
            results = _product(inner.to(precision), second, down_alpha[expert], None, precision)
            out.index_add_(0, token, results.to(summed) * topk_weights[token, choice, None].to(summed))
    return out.to(precision)
