"""SGLang's two methods for NVFP4 experts on Marlin. A layer that we arrange gets our function in its own runner."""

import functools
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ...cached import load
from ..fallback import note_fallback, wrong_device
from ..served_experts import Projection, local_ids, why_not_loaded

_NVFP4 = load("nvfp4")
# By whether there is a gate. Marlin's runner refuses the other pairs that we have.
_ACTIVATIONS = {True: ("silu", "gelu_tanh"), False: ("silu", "relu2")}
_LACKED_OPTIONS = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit")
_ONLY_LOADED = ("weight_packed", "weight_global_scale", "input_global_scale")


def serve_modelopt(module: ModuleType) -> None:
    _serve(module.ModelOptNvFp4FusedMoEMethod)


def serve_compressed_tensors(module: ModuleType) -> None:
    _serve(module.CompressedTensorsW4A16Nvfp4MoE)


def _serve(method: Any) -> None:
    """`prepare_moe_nvfp4_layer_for_marlin` would be too late a hook: by then up's global scale is gone."""
    process = method.process_weights_after_loading

    @functools.wraps(process)
    def process_weights_after_loading(self: Any, layer: Any) -> None:
        # A model's own subclass relies on the kernel that it chose.
        if type(self) is not method or not _chose_marlin(self.runner):
            return process(self, layer)
        if self.runner.fused_func is _run:  # after an update of other layers' weights
            return None
        if reason := _why_not_served(layer) or _why_not_computed(layer) or why_not_loaded(layer):
            note_fallback("a layer of NVFP4 experts", reason)
            return process(self, layer)
        _arrange(layer)
        self.runner.fused_func = _run

    method.process_weights_after_loading = process_weights_after_loading


def _chose_marlin(runner: Any) -> bool:
    """SGLang itself refuses Marlin's runner under any all-to-all dispatch."""
    from sglang.srt.layers.moe.utils import is_moe_runner_backend_explicit

    if runner is None or not runner.runner_backend.is_marlin():
        return False
    return runner.fused_func is _run or not is_moe_runner_backend_explicit(runner.runner_backend)


def _why_not_served(layer: Any) -> str | None:
    """These read the weights in Marlin's layout, or move them about."""
    from sglang.srt.runtime_context import get_exec, get_lora, get_parallel

    if get_lora().enable_lora or get_lora().lora_paths:
        return "LoRA is on"
    if get_exec().moe.enable_paged_experts:
        return "its experts are paged"
    if hasattr(layer.quant_method, "gpu_method"):
        return "KTransformers has some of its experts"
    if get_parallel().dwdp_size > 1:
        return "DWDP is on"
    return wrong_device(layer.w2_weight_scale)


def _why_not_computed(layer: Any) -> str | None:
    config = layer.moe_runner_config
    kind = f"{'gated' if config.is_gated else 'ungated'} {config.activation}"
    if layer.with_bias:
        return "it has biases"
    if config.activation not in _ACTIVATIONS[config.is_gated]:
        return f"its activation is {kind}"
    if config.swiglu_limit is not None and not (kind == "gated silu" and config.swiglu_limit > 0):
        return f"its {kind} has a swiglu_limit of {config.swiglu_limit}"
    if lacked := [name for name in _LACKED_OPTIONS if getattr(config, name) is not None]:
        return f"ours takes no {', '.join(lacked)}"
    if config.no_combine:
        return "it wants each route's result (no_combine)"
    if config.apply_router_weight_on_input and config.top_k != 1:
        return f"it weights the inputs of {config.top_k} routes for each token"
    return None


def _arrange(layer: Any) -> None:
    """Under the names from which both methods fill Marlin's `quant_info`."""
    # Inkling's checkpoints already have the gate's and up's rows in turn.
    is_halved = layer.moe_runner_config.is_gated and not getattr(layer, "inference_moe_w13_interleaved", False)
    for name, has_halves in ("w13", is_halved), ("w2", False):
        tensors = Projection.loaded(layer, name).arranged(_NVFP4, has_halves)
        for key in _ONLY_LOADED:
            if hasattr(layer, f"{name}_{key}"):
                delattr(layer, f"{name}_{key}")
        for key, tensor in zip(("weight", "weight_scale", "weight_scale_2"), tensors, strict=True):
            parameter = nn.Parameter(tensor, requires_grad=False)
            vars(parameter)["weight_loader"] = _refuse_update
            setattr(layer, f"{name}_{key}", parameter)
    layer.dispatcher.prebuild()  # its map of experts, which packed ids need and would not make it build


def _refuse_update(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("SGLang cannot update NVFP4 experts once they are arranged, for dropin or for Marlin")


def _routes(topk_output: Any, expert_map: Tensor | None) -> tuple[Tensor, Tensor]:
    """The dispatcher has made the ids local, unless they are packed."""
    from sglang.srt.layers.moe.moe_runner.marlin import _fused_unpack_packed_topk

    if hasattr(topk_output, "topk_weights"):
        return topk_output.topk_ids, topk_output.topk_weights
    ids, weights = _fused_unpack_packed_topk(topk_output.packed_topk_ids)
    return ids if expert_map is None else local_ids(ids, expert_map), weights


def _run(dispatch_output: Any, quant_info: Any, config: Any) -> Any:
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput

    x = dispatch_output.hidden_states
    ids, weights = _routes(dispatch_output.topk_output, quant_info.expert_map)
    if config.apply_router_weight_on_input:
        x, weights = (x * weights).to(x.dtype), torch.ones_like(weights)
    # For Marlin's runner, SGLang's router leaves this out of the weights.
    if config.routed_scaling_factor not in (None, 1):
        weights = weights.float() * config.routed_scaling_factor
    up = Projection(quant_info.w13_qweight, quant_info.w13_scales, quant_info.w13_global_scale).for_kernel()
    down = Projection(quant_info.w2_qweight, quant_info.w2_scales, quant_info.w2_global_scale).for_kernel()
    ending = config.activation, config.swiglu_limit
    out = _NVFP4.experts_fp4(x, ids, weights, *up, *down, *ending, total_experts=config.num_experts)
    return StandardCombineInput(hidden_states=out)
