"""A linear kernel for vLLM, chosen where vLLM would choose a weight-only one by itself."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Dynamic
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

from ...cached import load
from ..served_nvfp4 import arranged, factors_by_row

_NVFP4 = load("nvfp4")
_LOGGER = init_logger("vllm.dropin")


class DropinNvFp4LinearKernel(linear.NvFp4LinearKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        is_new = current_platform.has_device_capability(80) if compute_capability is None else compute_capability >= 80
        return (True, None) if is_new else (False, "dropin's NVFP4 product needs sm_80 or later")

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        # The factors get a name of their own, since a reload would shrink vLLM's parameter to one value, and move it.
        for name, value in zip(("weight", "weight_scale", "row_factors"), arranged(_NVFP4, layer), strict=True):
            replace_parameter(layer, name, value)

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return _NVFP4.linear_fp4(x, layer.weight, layer.weight_scale, layer.row_factors, bias)


def choosing_ours(original: Callable[..., Any]) -> Callable[..., Any]:
    """`register_linear_kernel` would not do: it appends behind Marlin, and weight-only layers ignore what it adds."""

    @functools.wraps(original)
    def init_nvfp4_linear_kernel(use_a16: bool = False, *args: Any, **kwargs: Any) -> Any:
        chosen = original(use_a16, *args, **kwargs)
        if not _gives_way(chosen, use_a16):
            return chosen
        _LOGGER.info_once("Using DropinNvFp4LinearKernel in place of %s", type(chosen).__name__)
        return DropinNvFp4LinearKernel(chosen.config)

    return init_nvfp4_linear_kernel


def _gives_way(chosen: Any, use_a16: bool) -> bool:
    return (
        # On Hopper, vLLM puts Humming in Marlin's place.
        type(chosen) in (linear.MarlinNvFp4LinearKernel, linear.HummingNvFp4LinearKernel)
        and (use_a16 or chosen.executed_activation_key(kNvfp4Dynamic) is None)
        and linear._get_linear_backend(quantization="nvfp4_w4a16" if use_a16 else "nvfp4_w4a4") == "auto"
        and not is_left_to_vllm(DropinNvFp4LinearKernel)
        and DropinNvFp4LinearKernel.is_supported()[0]
    )


def is_left_to_vllm(ours: type) -> bool:
    config = get_current_vllm_config_or_none()
    return (
        envs.VLLM_BATCH_INVARIANT
        or ours.__name__ in envs.VLLM_DISABLED_KERNELS
        # The daemon of `vllm preload` loads no plugin, and has arranged the weights for vLLM's own choice.
        or (config is not None and config.load_config.load_format == "ipc_cache")
    )


def separate_compiled_graphs(_: ModuleType) -> None:
    """vLLM would otherwise run a graph that it cached for Marlin's weights on ours, or the reverse."""
    original = envs.compile_factors
    envs.compile_factors = lambda: {**original(), "dropin_nvfp4": str(_NVFP4.ops.linear)}


def keep_scales_of_parts(module: ModuleType) -> None:
    """The scheme for compressed-tensors overwrites a fused layer's global scales before a kernel sees them."""
    scheme = module.CompressedTensorsW4A4Fp4
    original = scheme.process_weights_after_loading

    def process_weights_after_loading(self: Any, layer: Any) -> None:
        of_parts = 1 / layer.weight_global_scale.data
        original(self, layer)
        if isinstance(self.kernel, DropinNvFp4LinearKernel):
            replace_parameter(layer, "row_factors", factors_by_row(layer, of_parts))

    scheme.process_weights_after_loading = process_weights_after_loading
