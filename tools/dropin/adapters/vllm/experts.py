"""Experts for vLLM's modular kernel, and the hooks by which its two NVFP4 methods come to them.

Its backends are a closed enum, so a method that has chosen a weight-only one by itself is redirected afterwards.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import nvfp4_w4a16_moe_quant_config
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend, make_nvfp4_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Dynamic, kNvfp4Static
from vllm.model_executor.utils import move_parameter, replace_parameter
from vllm.platforms import current_platform

from ...cached import load
from ..fallback import note_fallback
from ..served_experts import Projection, local_ids, why_not_loaded
from .nvfp4 import is_left_to_vllm

_NVFP4 = load("nvfp4")
_LOGGER = init_logger("vllm.dropin")
_ACTIVATIONS = {
    MoEActivation.SILU: "silu",
    MoEActivation.SILU_NO_MUL: "silu",
    MoEActivation.GELU_TANH: "gelu_tanh",
    MoEActivation.GELU_TANH_NO_MUL: "gelu_tanh",
    MoEActivation.RELU2_NO_MUL: "relu2",
}


class DropinNvFp4Experts(modular_kernel.FusedMoEExpertsModular):
    """The base class declines LoRA, biases and batch invariance."""

    # The layer's map, if it holds one run of experts. The kernel then takes global ids, with no look-up.
    _map_of_run: Tensor | None = None
    _first_of_run = 0

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        return current_platform.has_device_capability(80)

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return weight_key == kNvfp4Static and activation_key is None

    @staticmethod
    def _supports_activation(activation: MoEActivation) -> bool:
        return activation in _ACTIVATIONS

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        return moe_parallel_config.use_ag_rs_all2all_kernels or not moe_parallel_config.use_all2all_kernels

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, columns: int, hidden: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (tokens, hidden)

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.expert_map is not None:
            places, run = layer.expert_map.tolist(), list(range(len(layer.w2_weight)))
            first = places.index(0)
            if places[first : first + len(run)] == run:
                self._map_of_run, self._first_of_run = layer.expert_map, first

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: MoEActivation,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        if self.post_gemm2_hook is not None:
            raise NotImplementedError("dropin's experts take no post_gemm2_hook: pass --moe-backend marlin")
        first = self._first_of_run if expert_map is self._map_of_run else 0
        if expert_map is not None and expert_map is not self._map_of_run:
            topk_ids = local_ids(topk_ids, expert_map)
        if apply_router_weight_on_input:  # vLLM has done that
            topk_weights = torch.ones_like(topk_weights)
        # vLLM's subclasses of Parameter would send each call through torch's dispatcher.
        up = Projection(w1.data, self.w1_scale.data, self.g1_alphas).for_kernel()
        down = Projection(w2.data, self.w2_scale.data, self.g2_alphas).for_kernel()
        ending = _ACTIVATIONS[activation], self.activation_config.clamp_limit
        # Fused shared experts are not in the global count.
        total = max(global_num_experts, first + len(w1))
        output.copy_(_NVFP4.experts_fp4(hidden_states, topk_ids, topk_weights, *up, *down, *ending, first, total))


def serve_modelopt(module: ModuleType) -> None:
    _serve(module.ModelOptNvFp4FusedMoE, "w13_weight_scale_2")


def serve_compressed_tensors(module: ModuleType) -> None:
    _serve(module.CompressedTensorsW4A4Nvfp4MoEMethod, "w13_weight_global_scale")


def _serve(method: Any, global_scales: str) -> None:
    """In place, since vLLM's loaders go by the class's name."""
    create = method.create_weights

    @functools.wraps(create)
    def create_weights(self: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
        create(self, layer, *args, **kwargs)
        # A model's own subclass relies on the kernel that it chose.
        if type(self) is not method or not _chose_weight_only(self):
            return
        if reason := _why_not(self.moe) or why_not_loaded(layer):
            return note_fallback("a layer of NVFP4 experts", reason)
        _LOGGER.info_once("Using DropinNvFp4Experts in place of %s", self.experts_cls.__name__)
        self.nvfp4_backend, self.experts_cls = NvFp4MoeBackend.MARLIN, DropinNvFp4Experts
        getattr(layer, global_scales).data.zero_()  # to tell those that no loader writes

    method.create_weights = create_weights
    method.process_weights_after_loading = _if_redirected(_arrange, method.process_weights_after_loading)
    method.get_fused_moe_quant_config = _if_redirected(_quant_config, method.get_fused_moe_quant_config)


def _if_redirected(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def either(self: Any, layer: Any) -> Any:
        return (ours if self.experts_cls is DropinNvFp4Experts else original)(self, layer)

    return either


def _chose_weight_only(method: Any) -> bool:
    return (
        method.nvfp4_backend in (NvFp4MoeBackend.MARLIN, NvFp4MoeBackend.HUMMING)
        and method.experts_cls.executed_activation_key(kNvfp4Static, None if method.use_a16 else kNvfp4Dynamic) is None
        and method.moe.moe_backend == "auto"
        and not is_left_to_vllm(DropinNvFp4Experts)
    )


def _why_not(moe: Any) -> str | None:
    if moe.qat_activation_key is not None:
        return f"its activations are rounded to {moe.qat_activation_key}"
    if moe.swiglu_alpha not in (None, 1) or moe.swiglu_beta not in (None, 0):
        return f"its swiglu_alpha is {moe.swiglu_alpha} and its swiglu_beta {moe.swiglu_beta}"
    if moe.swiglu_limit is not None and not (moe.activation is MoEActivation.SILU and moe.swiglu_limit > 0):
        return f"its {moe.activation.value} has a swiglu_limit of {moe.swiglu_limit}"
    ours = DropinNvFp4Experts
    _, reason = ours.is_supported_config(ours, moe, kNvfp4Static, None, moe.activation_format)
    return reason and f"our {reason}"


def _arrange(method: Any, layer: Any) -> None:
    """Also after each reload, when `replace_parameter` refills the memory that CUDA graphs read."""
    for name, has_halves in ("w13", method.moe.is_act_and_mul), ("w2", False):
        _, scales, alphas = Projection.loaded(layer, name).arranged(_NVFP4, has_halves)
        if hasattr(layer, f"{name}_weight_packed"):
            move_parameter(layer, f"{name}_weight_packed", f"{name}_weight")
        replace_parameter(layer, f"{name}_weight_scale", scales)
        replace_parameter(layer, f"{name}_alphas", alphas)
    # A layerwise reload works on passing copies of the parameters, which a new kernel would keep alive.
    if method.moe_kernel is None:
        method.moe_quant_config = quant_config = _quant_config(method, layer)
        method.moe_kernel = make_nvfp4_moe_kernel(quant_config, method.moe, method.experts_cls, method.nvfp4_backend)
        method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _quant_config(method: Any, layer: Any) -> Any:
    tensors = layer.w13_alphas, layer.w2_alphas, layer.w13_weight_scale, layer.w2_weight_scale
    return nvfp4_w4a16_moe_quant_config(*tensors, gemm1_clamp_limit=layer.swiglu_limit)
