"""SGLang's two hooks for NVFP4 linear layers on Marlin. The weights' layout binds them, so they go as a pair."""

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..fallback import note_fallback, wrong_device
from ..served_nvfp4 import BLOCK, arranged


def preparing(nvfp4: ModuleType, original: Callable[..., None]) -> Callable[..., None]:
    marlin = sys.modules[original.__module__]

    def prepare_nvfp4_layer_for_marlin(layer: Any, **others: Any) -> None:
        if _marlin_was_asked_for():
            return original(layer, **others)
        if reason := _unknown_arguments(marlin, others) or _why_not(layer):
            note_fallback("an NVFP4 linear layer", reason)
            return original(layer, **others)
        codes, scales, factors = arranged(nvfp4, layer)
        # SGLang tells an arranged output head by its int32, and would multiply by any other as it stands.
        tensors = (nn.Parameter(x, requires_grad=False) for x in (codes.view(torch.int32), scales, factors))
        layer.weight, layer.weight_scale, layer.weight_global_scale = tensors
        layer.workspace = None

    return prepare_nvfp4_layer_for_marlin


def applying(nvfp4: ModuleType, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply_fp4_marlin_linear(
        input: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        weight_global_scale: Tensor | None,
        workspace: Tensor | None,
        size_n: int,
        size_k: int,
        bias: Tensor | None = None,
        use_fp32_reduce: bool = True,
        **others: Any,
    ) -> Tensor:
        """Ours always sums in float32, which `use_fp32_reduce=False` allows but does not demand."""
        # MXFP4 layers have one, and so have those that we left to Marlin.
        if workspace is not None:
            tensors = (input, weight, weight_scale, weight_global_scale, workspace)
            return original(*tensors, size_n, size_k, bias, use_fp32_reduce, **others)
        if others:
            raise TypeError(f"dropin's apply_fp4_marlin_linear takes no {', '.join(others)}")
        return nvfp4.linear_fp4(input, weight.view(torch.uint8), weight_scale, weight_global_scale, bias)

    return apply_fp4_marlin_linear


def _marlin_was_asked_for() -> bool:
    from sglang.srt.runtime_context import get_exec

    return get_exec().kernel.fp4_gemm_runner_backend == "marlin"


def _unknown_arguments(marlin: ModuleType, others: dict[str, Any]) -> str | None:
    """Asked before the weights are arranged, since Marlin could not take a product back afterwards."""
    # The product is a registered op, so only its fake has a signature.
    fake = getattr(marlin, "fake_apply_fp4_marlin_linear", None)
    if fake is None:
        return "this SGLang's product has an unknown signature"
    ours = inspect.signature(marlin.apply_fp4_marlin_linear).parameters
    unknown = [*others, *(name for name in inspect.signature(fake).parameters if name not in ours)]
    return f"ours takes no {', '.join(unknown)}" if unknown else None


def _why_not(layer: Any) -> str | None:
    rows, depth = layer.output_size_per_partition, layer.input_size_per_partition
    weight, scales = layer.weight, layer.weight_scale
    if depth % BLOCK or (weight.dtype, weight.shape) != (torch.uint8, (rows, depth // 2)):
        return f"its weight is {weight.dtype} {list(weight.shape)}, not {rows} rows of {depth} codes"
    if (scales.dtype, scales.shape) != (torch.float8_e4m3fn, (rows, depth // BLOCK)):
        return f"its scales are {scales.dtype} {list(scales.shape)}, not one e4m3 for each {BLOCK} codes"
    return wrong_device(weight)
