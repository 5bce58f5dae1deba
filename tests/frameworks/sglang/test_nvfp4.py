"""SGLang's own quantisation methods load, arrange and run their layers with our product in Marlin's place."""

from unittest import TestCase

import pytest
import torch
from sglang.srt.layers.linear import MergedColumnParallelLinear
from sglang.srt.layers.logits_processor import should_apply_lm_head_quant_method
from sglang.srt.layers.quantization import fp4_utils, marlin_utils_fp4, modelopt_quant
from sglang.srt.layers.quantization.compressed_tensors.schemes.compressed_tensors_w4a16_nvfp4 import (
    CompressedTensorsW4A16Fp4,
)
from sglang.srt.runtime_context import get_context

from ..nvfp4_weights import Weight, assert_is_product

METHODS = {
    "modelopt": lambda: modelopt_quant.ModelOptFp4LinearMethod(modelopt_config()),
    "modelopt, weights only": lambda: modelopt_quant.ModelOptNvFp4A16LinearMethod(modelopt_config()),
    "compressed-tensors": CompressedTensorsW4A16Fp4,
}


class ReachedMarlinError(Exception): ...


def modelopt_config():
    return modelopt_quant.ModelOptFp4Config(is_checkpoint_nvfp4_serialized=True, group_size=16)


@pytest.fixture(autouse=True)
def _as_before_blackwell(monkeypatch):
    def reach_marlin(device):
        raise ReachedMarlinError

    monkeypatch.setattr(fp4_utils, "FP4_GEMM_RUNNER_BACKEND", fp4_utils.Fp4GemmRunnerBackend.MARLIN)
    monkeypatch.setattr(marlin_utils_fp4, "marlin_make_workspace", reach_marlin)
    with get_context().override_server_args():
        yield


def loaded(name, weights, dtype=torch.bfloat16):
    """The layer's product."""
    depth, widths, method = 2 * weights[0].codes.shape[1], [len(weight.codes) for weight in weights], METHODS[name]()
    layer = MergedColumnParallelLinear(depth, widths, False, params_dtype=dtype, parallel_group="replicated")
    del layer.weight
    sizes = {"input_size_per_partition": depth, "output_partition_sizes": widths}
    whole = {"input_size": depth, "output_size": sum(widths)}
    method.create_weights(layer, **sizes, **whole, params_dtype=dtype, weight_loader=layer.weight_loader_v2)
    for part, weight in enumerate(weights):
        for key, tensor in (weight.for_modelopt() if "modelopt" in name else weight.for_compressed_tensors()).items():
            layer.weight_loader_v2(getattr(layer, key), tensor, part)
    method.process_weights_after_loading(layer)
    # Or, as an output head, SGLang would multiply by the raw codes.
    assert "modelopt" not in name or should_apply_lm_head_quant_method(layer, method)
    apply = method.apply if "modelopt" in name else method.apply_weights
    return lambda x, bias=None: apply(layer, x, bias)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(("depth", "dtype"), [(128, torch.half), (80, torch.bfloat16)])
def test_a_fused_layer_with_a_bias(name, depth, dtype):
    weights = [Weight.random(rows, depth, 0.02) for rows in (24, 136)]
    x, bias = torch.randn(2, 3, depth).to(dtype), torch.randn(160).to(dtype)
    product = loaded(name, weights, dtype)
    assert_is_product(product(x, bias), x, weights, bias)
    with pytest.raises(ValueError, match="codes"):
        product(x[..., :-16])


def test_fused_parts_keep_their_own_scales_in_one_graph(compile_whole):
    weights, x = [Weight.random(32, 64, 0.01), Weight.random(16, 64, 0.04)], torch.randn(3, 64).bfloat16()
    assert_is_product(compile_whole(loaded("modelopt", weights))(x), x, weights)


def test_a_user_who_names_marlin_gets_it():
    with get_context().override_server_args(fp4_gemm_runner_backend="marlin"), pytest.raises(ReachedMarlinError):
        loaded("modelopt", [Weight.random(64, 128, 0.01)])


def test_a_product_with_a_new_argument_stays_marlins(monkeypatch):
    monkeypatch.setattr(marlin_utils_fp4, "fake_apply_fp4_marlin_linear", lambda input, weight, shift=None: input)
    with TestCase().assertLogs("dropin") as logs, pytest.raises(ReachedMarlinError):
        loaded("modelopt", [Weight.random(64, 128, 0.01)])
    assert "ours takes no shift" in logs.output[0]


def test_weights_that_marlin_repacked_go_to_it():
    """Without a GPU, only its op's fake can answer. Ours would refuse these scales."""
    with torch.device("meta"):
        x, weight = torch.zeros(1, 128).bfloat16(), torch.zeros(8, 128).int()
    assert marlin_utils_fp4.apply_fp4_marlin_linear(x, weight, weight, None, weight, 64, 128).shape == (1, 64)
