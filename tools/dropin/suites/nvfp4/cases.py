"""Calls of nvfp4's functions."""

import math
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...parity import Tolerance
from ...problem import OUTPUT_GRADIENT, Problem, compared_rows
from .inputs import random_codes, random_scales, tile_scales, values_to_quantize

MOST_SCRATCH_BYTES = 1 << 30


def product_tolerance(dtype: torch.dtype, roundings: int = 1) -> Tolerance:
    """Upstream only asks for a cosine of 0.97 with the unquantised product. This one is what rounding can cost."""
    if dtype == torch.float32:
        roundings *= 16  # those of the sums are then as large as the result's
    return Tolerance(dtype, absolute=math.inf, relative=0, cosine=(roundings * torch.finfo(dtype).eps) ** 2 / 7)


@dataclass(frozen=True)
class _Weights:
    rows: int
    columns: int
    depth: int
    dtype: torch.dtype = torch.bfloat16
    scales: str = "usual"
    # Bytes before each row of codes.
    gap: int = 0

    def _problem(self, function: str, arguments: dict[str, Any]) -> Problem:
        fast = self.depth > 0 and self.gap % 16 == 0
        outputs: dict[str, Tolerance | None] = {"out": product_tolerance(self.dtype)}
        on_ampere = [{"ampere" if fast else "portable"}]
        if (
            fast and self.rows * (3 if self.dtype == torch.float32 else 1) > 256
        ):  # a card with tcgen05 may leave these to the portable path
            on_ampere += [{"portable"}] * (self.depth < 1024 or self.dtype == torch.float16)
        return Problem(
            function,
            arguments,
            outputs,
            self.dtype,
            fast=fast,
            on_ampere=on_ampere,
            most_scratch_bytes=MOST_SCRATCH_BYTES,
        )


@dataclass(frozen=True)
class Product(_Weights):
    alpha: float | None = 0.37
    alpha_dtype: torch.dtype = torch.float32
    small_tiles: bool = False
    # If given, `out` is, with this many elements between its rows.
    out_gap: int | None = None
    invariant: bool = False

    def build(self, kernel: ModuleType) -> Problem:
        a_scales, tile_rows = random_scales(self.rows, self.depth, self.scales), 8 if self.small_tiles else 128
        arguments = {
            "a": random_codes(self.rows, self.depth, self.gap),
            "b": random_codes(self.columns, self.depth, self.gap).T,
            "a_descale": tile_scales(a_scales, tile_rows),
            "b_descale": tile_scales(random_scales(self.columns, self.depth, self.scales)).T,
            "alpha": None if self.alpha is None else (self.alpha * (1 + torch.rand(1))).to(self.alpha_dtype),
            "out_dtype": self.dtype,
            "use_8x4_sf_layout": self.small_tiles,
        }
        problem = replace(self._problem("mm_fp4", arguments), row_arguments=["a"])
        if self.invariant:
            arguments["batch_invariant"], problem.pathless = True, True
        if self.out_gap is not None:
            arguments["out"] = torch.zeros(self.rows, self.columns + self.out_gap, dtype=self.dtype)[:, : self.columns]
            return replace(problem, in_place=True)
        # Tiled scales have no rows to index, so a sample's are tiled anew.
        if sample := compared_rows(problem, [torch.empty(()).expand(self.rows, self.columns)]):
            problem.reference_arguments["a_descale"] = tile_scales(a_scales[sample], tile_rows)
        return problem


@dataclass(frozen=True)
class RowSplit:
    """A product through one of FastVideo's functions."""

    function: str
    product: Product

    def build(self, kernel: ModuleType) -> Problem:
        problem = self.product.build(kernel)
        arguments = {name.replace("descale", "scale"): value for name, value in problem.arguments.items()}
        arguments |= {"block_size": 16, "backend": "cudnn", "use_nvfp4": True}
        if self.function == "_mm_fp4":
            arguments["out"] = None
        elif self.function == "_mm_fp4_chunked":
            arguments["parts"] = 2
        return replace(problem, function=self.function, arguments=arguments)


@dataclass(frozen=True)
class Linear(_Weights):
    # "none", "one", "each" or "number", which makes the inputs' global scale a number too
    alpha: str = "one"
    bias: torch.dtype | None = torch.bfloat16
    quantize_input: bool = False
    differentiated: bool = False
    # If given, `x` is [batch, rows, depth].
    batch: int | None = None

    def build(self, kernel: ModuleType) -> Problem:
        leading = (self.rows,) if self.batch is None else (self.batch, self.rows)
        x = torch.randn(*leading, self.gap + self.depth, dtype=self.dtype)[..., self.gap :]
        alpha = (torch.rand(self.columns if self.alpha == "each" else 1) + 0.5) / (900 if self.quantize_input else 3)
        arguments: dict[str, Any] = {
            "x": x,
            "codes": random_codes(self.columns, self.depth, self.gap),
            "scales": tile_scales(random_scales(self.columns, self.depth, self.scales)),
            "alpha": None if self.alpha == "none" else alpha,
            "bias": None if self.bias is None else 20 * torch.randn(self.columns, dtype=self.bias),
            "input_global_scale": 300 + torch.rand(1) if self.quantize_input else None,
        }
        if self.alpha == "number":
            # Fixed, so that a captured graph serves every draw.
            arguments |= {"alpha": 1e-3, "input_global_scale": 300.3} if self.quantize_input else {"alpha": 0.37}
        problem = self._problem("linear_fp4", arguments)
        if not self.differentiated:
            return replace(problem, row_arguments=["x"])
        arguments[OUTPUT_GRADIENT] = torch.randn(*leading, self.columns, dtype=self.dtype)
        problem.outputs |= {
            "dx": product_tolerance(self.dtype, roundings=2),
            "dbias": product_tolerance(self.bias or self.dtype),
        }
        return replace(problem, differentiated=["x", "bias"])


def _exact(function: str, arguments: dict[str, Any], *outputs: str) -> Problem:
    return Problem(function, arguments, dict.fromkeys(outputs), pathless=True)


@dataclass(frozen=True)
class Quantize:
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    layout: int = 0
    values: str = "normal"
    # A number, or "usual", "half", "rows", "inverted" or "per-token".
    global_scale: float | str = "usual"
    # "none", "transposed", "unaligned" or "columns"
    strides: str = "none"
    # "MAE" or "MSE", to choose between 4 and 6
    measure: str | None = None
    out_scale: bool = False

    def _input(self) -> Tensor:
        x = values_to_quantize(self.shape, self.dtype, self.values)
        if self.strides == "unaligned":
            return torch.cat([x[..., :3], x], -1)[..., 3:]
        if self.strides == "columns":
            return torch.stack([x, x], -1)[..., 0]
        return x.mT if self.strides == "transposed" else x

    def build(self, kernel: ModuleType) -> Problem:
        problem = self._plain_problem()
        if self.measure:
            problem.arguments["nvfp4_4over6"] = kernel.NVFP44Over6Config(err_mode=self.measure)
        if self.out_scale:
            problem.arguments["out_scale"] = 0.3 + torch.rand(())
        return problem

    def _plain_problem(self) -> Problem:
        x, outputs = self._input(), ("codes", "scales")
        if self.global_scale == "per-token":
            arguments = {"a": x, "a_global_sf": torch.tensor([1 / 2688]), "sfLayout": self.layout}
            return _exact("nvfp4_quantize", arguments | {"per_token_activation": True}, *outputs, "row_scales")
        scale = 2688 / x.float().abs().max()
        if isinstance(self.global_scale, float):
            scale = torch.tensor(self.global_scale)
        elif self.global_scale == "half":
            scale = scale.half()
        elif self.global_scale == "rows":
            scale = scale * (0.5 + torch.rand(math.prod(self.shape[:-1])))
        elif self.global_scale == "inverted":
            flags = {"is_sf_swizzled_layout": self.layout != 2, "is_sf_8x4_layout": self.layout == 1}
            arguments = {"input": x, "global_scale": 1 / scale, "is_global_scale_inversed": True}
            return _exact("fp4_quantize", arguments | flags, *outputs)
        return _exact("nvfp4_quantize", {"a": x, "a_global_sf": scale, "sfLayout": self.layout}, *outputs)


@dataclass(frozen=True)
class Dequantize:
    rows: int
    depth: int
    layout: int = 0
    factors: int = 1
    gap: int = 0

    def build(self, kernel: ModuleType) -> Problem:
        scales = torch.randint(256, (self.rows, self.depth // 16), dtype=torch.uint8)
        arguments = {
            "e2m1_tensor": random_codes(self.rows, self.depth, self.gap),
            "ufp8_scale_tensor": scales if self.layout == 2 else tile_scales(scales, 8 if self.layout else 128),
            "global_scale_tensor": torch.rand(self.factors) if self.factors else None,
            "is_sf_swizzled_layout": self.layout != 2,
            "is_sf_8x4_layout": self.layout == 1,
        }
        return _exact("e2m1_and_ufp8sf_scale_to_float", arguments, "values")


@dataclass(frozen=True)
class Interleave:
    shape: tuple[int, ...]
    function: str = "block_scale_interleave"
    given_out: bool = False

    def build(self, kernel: ModuleType) -> Problem:
        linear = torch.randint(256, self.shape, dtype=torch.uint8)
        if not self.given_out:
            return _exact(self.function, {"unswizzled_sf": linear}, "tiled")
        out = torch.zeros_like(kernel.reference.block_scale_interleave(linear))
        return replace(_exact(self.function, {"unswizzled_sf": linear, "out": out}, "out"), in_place=True)
