"""vLLM's own quantisation methods load, arrange and run their layers with our kernel, where it should be chosen."""

import pytest
import torch
from vllm import envs
from vllm.compilation.caching import compute_env_and_config_hashes
from vllm.config import KernelConfig, LoadConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.model_loader.reload import direct

import dropin

from ..nvfp4_weights import Weight, assert_is_product
from .quantization import METHODS

OURS = "DropinNvFp4LinearKernel"


def loaded(method, weights, dtype=torch.bfloat16):
    depth, widths = 2 * weights[0].codes.shape[1], [len(weight.codes) for weight in weights]
    layer = MergedColumnParallelLinear(depth, widths, params_dtype=dtype, quant_config=METHODS[method](), prefix="up")
    direct.record_checkpoint_layout(layer)
    return filled(layer, method, weights)


def filled(layer, method, weights):
    for part, weight in enumerate(weights):
        tensors = weight.for_modelopt() if "modelopt" in method else weight.for_compressed_tensors()
        if "weights only" not in method:
            tensors["input_scale" if "modelopt" in method else "input_global_scale"] = torch.tensor(2.0)
        for name, tensor in {**tensors, "bias": torch.randn(len(weight.codes))}.items():
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, tensor, part)
    layer.quant_method.process_weights_after_loading(layer)
    return layer.requires_grad_(False)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("depth", "factors", "dtype"), [(128, (0.02, 0.02), torch.half), (80, (0.01, 0.04), None)])
def test_a_fused_layer_with_a_bias(one_rank, method, depth, factors, dtype):
    torch.manual_seed(0)
    weights = [Weight.random(rows, depth, factor) for rows, factor in zip((24, 136), factors, strict=True)]
    layer = loaded(method, weights, dtype or torch.bfloat16)
    x = torch.randn(2, 3, depth).to(layer.params_dtype)
    assert_is_product(layer(x)[0], x, weights, layer.bias)
    assert layer.weight.shape == (160, depth // 2)
    with pytest.raises(ValueError, match="codes"):
        layer(x[..., :-16])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("depth", [128, 80])
def test_a_reload_refills_the_memory_that_graphs_read(one_rank, method, depth):
    def weights(*factors):
        return [Weight.random(rows, depth, factor) for rows, factor in zip((24, 136), factors, strict=True)]

    layer, x = loaded(method, weights(0.02, 0.02)), torch.randn(3, depth).bfloat16()
    captured = [tensor.data for tensor in (layer.weight, layer.weight_scale, layer.row_factors)]
    for new in weights(0.01, 0.04), weights(0.03, 0.02), weights(0.01, 0.01):
        direct.begin_direct_reload(layer)
        assert_is_product(filled(layer, method, new)(x)[0], x, new, layer.bias)
        assert all(map(torch.Tensor.is_set_to, captured, (layer.weight, layer.weight_scale, layer.row_factors)))


def test_one_graph_serves_every_batch(one_rank, compile_whole):
    weights = [Weight.random(32, 80, 0.01), Weight.random(16, 80, 0.03)]
    layer = loaded("compressed-tensors", weights)
    compiled = compile_whole(lambda x: layer(x)[0], dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in 3, 70:
            x = torch.randn(rows, 80).bfloat16()
            assert_is_product(compiled(x), x, weights, layer.bias)


def chosen(use_a16, **kernels):
    with set_current_vllm_config(VllmConfig(kernel_config=KernelConfig(**kernels))):
        return type(linear.init_nvfp4_linear_kernel(use_a16=use_a16)).__name__


@pytest.mark.parametrize(
    ("capability", "use_a16", "expected"),
    [
        *[(capability, use_a16, OURS) for capability in (80, 89, 90) for use_a16 in (False, True)],
        (75, True, "MarlinNvFp4LinearKernel"),
        (100, False, "CutlassNvFp4LinearKernel"),
        (120, False, "CutlassNvFp4LinearKernel"),
    ],
)
def test_the_kernel_that_is_chosen(pretend, capability, use_a16, expected):
    pretend(capability)
    assert chosen(use_a16) == expected


@pytest.mark.parametrize("use_a16", [False, True])
def test_a_users_choice_stands(monkeypatch, use_a16):
    assert chosen(use_a16, linear_backend="marlin") == "MarlinNvFp4LinearKernel"
    scheme = "nvfp4_w4a16" if use_a16 else "nvfp4_w4a4"
    assert chosen(use_a16, linear_backend_per_quant={scheme: "marlin"}) == "MarlinNvFp4LinearKernel"
    monkeypatch.setitem(vars(envs), "VLLM_DISABLED_KERNELS", [OURS])
    assert chosen(use_a16) == "MarlinNvFp4LinearKernel"


def test_preloaded_weights_stay_with_the_kernel_that_arranged_them():
    with set_current_vllm_config(VllmConfig(load_config=LoadConfig(load_format="ipc_cache"))):
        assert type(linear.init_nvfp4_linear_kernel(use_a16=True)) is linear.MarlinNvFp4LinearKernel


def test_humming_gives_way_unless_it_quantises_inputs_or_must_be_invariant(monkeypatch):
    humming = linear.HummingNvFp4LinearKernel
    monkeypatch.setattr(humming, "is_supported", lambda *_: (True, None))
    monkeypatch.setattr(humming, "executed_activation_key", staticmethod(lambda key: key))
    assert (chosen(use_a16=True), chosen(use_a16=False)) == (OURS, humming.__name__)
    monkeypatch.setitem(vars(envs), "VLLM_BATCH_INVARIANT", True)
    assert chosen(use_a16=True) == humming.__name__


def test_vllms_cache_of_graphs_is_keyed_by_our_build():
    *_, factors, _ = compute_env_and_config_hashes(VllmConfig())
    assert str(dropin.load("nvfp4").ops.linear) in factors.values()
